"""Uses an installed kvflash and its commands. The argument is the I/O that it was built for."""

import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import kvflash
from kvflash import _native


def command(name, *arguments):
    line = [Path(sys.executable).parent / name, *arguments]
    return json.loads(subprocess.run(line, check=True, stdout=subprocess.PIPE).stdout)


files = {file.name for file in metadata.files("kvflash")}
assert {"py.typed", "_native.pyi", "LICENSE", "NOTICE"} <= files
assert Path(kvflash.__file__).is_relative_to(sys.prefix)
assert (sys.argv[1] == "io_uring") == _native.HAS_URING
assert not any(map(shutil.which, ["cc", "c++", "gcc", "g++"])), "a compiler is on PATH"
for mapping in Path("/proc/self/maps").read_text().splitlines():
    assert "liburing" not in mapping or sys.prefix in mapping, f"not in the wheel: {mapping}"

with tempfile.TemporaryDirectory(dir=".") as folder:
    path, keys = Path(folder) / "kv", kvflash.Namespace("m", "float16", 4).keys(range(32))
    blocks = [os.urandom(100_000) for _ in keys]
    with kvflash.open_sync(path, "16MiB") as store:
        store.put(keys, blocks)
    with kvflash.open_sync(path) as store:
        assert store.get_prefix(keys) == blocks
    assert command("kvflash", "stat", path, "--json")["blocks"] == len(keys)
    assert command("kvflash-fsck", path, "--json")["blocks"] == len(keys)
    bench = command("kvflash-bench", "--size=8m", f"--directory={folder}", "--output-format=json")
    assert bench["jobs"][0]["read"]["io_bytes"] == 8 << 20
print(f"works on Python {platform.python_version()}, with {store.stats().ioengine}")
