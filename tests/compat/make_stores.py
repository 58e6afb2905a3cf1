"""Writes the stores that a release leaves for later builds to open.

Run it once for a new format version, as `python -m tests.compat.make_stores`, and commit the
archive. The archives of earlier versions are never written again.
"""

import json
import shutil
import tarfile
import tempfile
from pathlib import Path

import kvflash
from kvflash.adapters.backend import Backend, Scope, Settings
from kvflash.log.layout import FORMAT_VERSION
from tests.support import KIB, key

SCOPE = Scope("engine", "tenant", dtype="bfloat16")
NAMES = [b"first", b"second"]


def payload(number, size):
    """Every page differs, and all compress well."""
    return b"".join(key((number, page))[:8] * 512 for page in range(-(-size // 4096)))[:size]


def fill(store):
    """Leaves deleted, evicted and moved blocks, and some that span segments."""
    sizes = {}

    def put(number, size):
        sizes[number] = size
        assert store.put([key(number)], [payload(number, size)]) == [kvflash.PutStatus.STORED]
        store.flush()

    for number in range(400):
        put(number, 9000 + number)
        store.touch([key(hot) for hot in range(0, min(number, 100), 5)])
    for number, size in enumerate([1, 4095, 4096, 4097, 200 * KIB + 1], start=1000):
        put(number, size)
    deleted = [398, 50]
    assert all(store.sizes(map(key, deleted)))
    store.delete(map(key, deleted))
    store.flush()
    assert store.stats().moved_bytes and store.stats().evicted_blocks
    present = {number: size for number, size in sizes.items() if key(number) in store}
    assert all(number in present for number in range(1000, 1005))
    return {"present": present, "absent": [number for number in sizes if number not in present]}


def main():
    target = Path(__file__).parent / f"stores-v{FORMAT_VERSION}.tar.xz"
    with tempfile.TemporaryDirectory() as scratch:
        root, stores = Path(scratch), {}
        with kvflash.open_sync(root / "closed", "2MiB") as store:
            contents = fill(store)
            shutil.copytree(root / "closed", root / "killed")
        stores = {name: {"paths": [name], **contents} for name in ("closed", "killed")}
        with kvflash.open_sync([root / "left", root / "right"], "4MiB") as store:
            stores["two drives"] = {"paths": ["left", "right"], **fill(store)}
        backend = Backend(Settings.parse({"path": root / "catalog", "capacity": "1MiB"}))
        catalog = backend.open_catalog(SCOPE, lambda *event: None)
        backend.write(SCOPE.keys(NAMES), [payload(0, 10), payload(1, 20)])
        catalog.add(SCOPE.keys(NAMES), NAMES)
        backend.close()
        (root / "contents.json").write_text(json.dumps(stores))
        with tarfile.open(target, "x:xz") as archive:
            for path in sorted(root.iterdir()):
                archive.add(path, path.name)


if __name__ == "__main__":
    main()
