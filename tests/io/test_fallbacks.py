import errno
import platform
import subprocess

import pytest

import kvflash
from kvflash import _native
from tests.support import blocks, keys, mounted, needs_root, run_python

needs_liburing = pytest.mark.skipif(not _native.HAS_URING, reason="built without liburing")

ROUND_TRIP = """
        with kvflash.open_sync(sys.argv[1], "64MiB") as store:
            store.put(keys(8), blocks(keys(8), MIB))
            assert store.get(keys(8)) == blocks(keys(8), MIB)
            print(store.stats().ioengine)
"""


def refusing(call, error):
    """Source that makes a system call fail from then on, as a container's seccomp profile does."""
    return f"""
        import ctypes, struct
        load_number, equals, answer = 0x20, 0x15, 0x06
        rules = [(load_number, 0, 0, 0), (equals, 0, 1, {call}),
                 (answer, 0, 0, 0x50000 | {error}), (answer, 0, 0, 0x7FFF0000)]
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *r) for r in rules))
        program = struct.pack("HP", len(rules), ctypes.addressof(code))
        no_new_privileges, seccomp, as_filter = 38, 22, 2
        prctl = ctypes.CDLL(None).prctl
        assert prctl(no_new_privileges, 1, 0, 0, 0) == prctl(seccomp, as_filter, program) == 0
    """


@needs_liburing
@pytest.mark.skipif(platform.machine() not in ("x86_64", "aarch64"), reason="system call numbers")
@pytest.mark.parametrize(
    ("call", "error", "advice"),
    [(425, errno.EPERM, "seccomp"), (426, errno.EPERM, "seccomp"), (425, errno.ENOMEM, "ulimit")],
)
def test_threads_take_over_with_one_warning_where_io_uring_is_refused(path, call, error, advice):
    done = run_python(refusing(call, error) + ROUND_TRIP, path)
    assert done.stdout == "threads\n"
    (warning,) = done.stderr.splitlines()
    assert "io_uring was refused" in warning
    assert advice in warning


def test_build_without_liburing_warns_once_or_refuses_if_rings_are_demanded(path):
    source = refusing(425, errno.ENOSYS) + "\n        kvflash._native.HAS_URING = False"
    demanding = "\n        kvflash.open_sync(sys.argv[1], '8MiB', ioengine='io_uring')"
    assert "install liburing-dev" in run_python(source + demanding, path, returncode=1).stderr
    assert not path.exists()
    assert run_python(source + ROUND_TRIP, path).stderr.count("install liburing-dev") == 1


@pytest.mark.parametrize("limit", [64 << 10, 0])
def test_works_under_a_low_limit_on_locked_memory(path, limit):
    source = f"""
        import ctypes, resource, struct
        resource.setrlimit(resource.RLIMIT_MEMLOCK, ({limit}, {limit}))
        # The limit does not bind a process that has CAP_IPC_LOCK.
        header, sets = ctypes.create_string_buffer(struct.pack("Ii", 0x20080522, 0)), bytes(24)
        assert ctypes.CDLL(None).capset(header, sets) == 0
    """
    assert run_python(source + ROUND_TRIP, path).stdout in ("io_uring\n", "threads\n")


@needs_root
def test_buffered_io_takes_over_with_one_warning_where_o_direct_is_refused(
    tmp_path, ioengine, caplog
):
    with mounted(tmp_path / "ramfs", "-t", "ramfs", "none") as point:
        with kvflash.open_sync(point, "16MiB", ioengine=ioengine) as store:
            store.put(keys(4), blocks(keys(4), 300_001))
            assert not store.stats().direct_io
        (record,) = caplog.records
        assert "O_DIRECT" in record.getMessage()
        with kvflash.open_sync(point, ioengine=ioengine) as store:
            assert store.get(keys(4)) == blocks(keys(4), 300_001)


@pytest.mark.parametrize(("alignment", "cause"), [(0, "not supported"), (16384, "16384 bytes")])
def test_alignment_that_pages_do_not_meet_means_the_page_cache(
    path, monkeypatch, caplog, alignment, cause
):
    monkeypatch.setattr(_native, "direct_io_alignment", lambda fd: alignment)
    with kvflash.open_sync(path, "4MiB") as store:
        store.put(keys(9), blocks(keys(9), 65536))
        assert store.get(keys(9)) == blocks(keys(9), 65536)
        assert not store.stats().direct_io
    assert cause in caplog.text


@needs_root
def test_alignment_is_that_of_the_drive(tmp_path):
    image = tmp_path / "image"
    image.write_bytes(bytes(1 << 20))
    for sector_bytes in (512, 4096):
        losetup = ["losetup", "--find", "--show", f"--sector-size={sector_bytes}", image]
        made = subprocess.run(losetup, capture_output=True, text=True)
        if made.returncode:
            pytest.skip(f"no loop device here: {made.stderr.strip()}")
        try:
            with open(made.stdout.strip(), "rb") as device:
                alignment = _native.direct_io_alignment(device.fileno())
        finally:
            subprocess.run(["losetup", "--detach", made.stdout.strip()], check=True)
        if alignment is None:
            pytest.skip("this kernel does not report it")
        assert alignment == sector_bytes
