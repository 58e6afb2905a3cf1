import ctypes
import errno
import json
import os
import resource
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

import kvflash
from kvflash.cli.main import main
from kvflash.volume import diagnosis
from tests.compat.surface import assert_json_pinned
from tests.faults.rig import Rig, tool, truncate
from tests.io.test_fallbacks import needs_liburing, refusing
from tests.support import MIB, fill, needs_root, python_command, readable

DOCTOR = """
        from kvflash.cli.main import main
        sys.exit(main(["doctor", sys.argv[1], "--json"]))
"""
WITHOUT_CAPABILITIES = """
        import ctypes, struct
        header, sets = ctypes.create_string_buffer(struct.pack("Ii", 0x20080522, 0)), bytes(24)
        assert ctypes.CDLL(None).capset(header, sets) == 0
"""
HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage")
needs_huge_pages = pytest.mark.skipif(not HUGE_PAGES.exists(), reason="not in this kernel")


@pytest.fixture
def rig(tmp_path):
    with ExitStack() as undo:
        yield Rig(tmp_path, undo)


@pytest.fixture
def doctor(capsys):
    def run(path):
        status = main(["doctor", str(path), "--json"])
        return checks_of(status, capsys.readouterr().out)

    return run


def checks_of(status, output):
    assert_json_pinned("kvflash doctor", report := json.loads(output))
    assert status == any(check["status"] != "ok" for check in report["checks"])
    assert all(check["cure"] for check in report["checks"] if check["status"] == "warning")
    return {c["name"]: f"{c['status']}: {c['message']}; {c['cure']}" for c in report["checks"]}


def doctor_after(source, path, wrapper=()):
    command = [*wrapper, *python_command(source + DOCTOR, path)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert not done.stderr
    return checks_of(done.returncode, done.stdout)


def under_memlock(limit):
    return f"""
        import resource
        resource.setrlimit(resource.RLIMIT_MEMLOCK, ({limit}, {limit}))
        {WITHOUT_CAPABILITIES}
    """


def test_folder_that_does_not_exist_is_not_made(doctor, rig):
    disk = rig.disk()
    checks = doctor(disk.point / "a" / "kv")
    assert checks["file_system"] == "ok: ext4; None"
    assert checks["direct_io"].startswith("ok")
    assert os.listdir(disk.point) == ["lost+found"]


@pytest.mark.parametrize("shared", [False, True])
def test_store_in_use_goes_on_and_stays_locked(doctor, path, shared):
    with kvflash.open_sync(path, "8MiB", shared=shared) as store:
        fill(store, range(4))
        assert doctor(path)["direct_io"].startswith("ok") == store.stats().direct_io
        with pytest.raises(kvflash.StoreInUseError):
            kvflash.open_sync(path)
        assert readable(store, range(4)) == [0, 1, 2, 3]


def test_engine_that_may_not_list_the_folder_still_gets_the_other_checks(doctor, path):
    kvflash.open_sync(path, "8MiB").close()
    as_owner = doctor(path)
    path.chmod(0o100)
    try:
        checks = doctor_after(WITHOUT_CAPABILITIES, path)
    finally:
        path.chmod(0o700)
    assert checks["file_system"] == as_owner["file_system"]
    assert "run this as the store's user" in checks["direct_io"]


def test_raw_device_is_not_written_even_if_it_is_not_a_store(doctor, rig):
    device = rig.loop(4 * MIB)
    device.write_bytes(before := os.urandom(4 * MIB))
    checks = doctor(device)
    assert "ok: none: a raw device" in checks["file_system"]
    assert checks["direct_io"].startswith("ok")
    assert device.read_bytes() == before
    assert main(["format", "--force", str(device)]) == 0
    with kvflash.open_sync(device):
        assert diagnosis.diagnose([device])[-1].status == "ok"


@pytest.mark.parametrize("kind", ["write back", "write through"])
def test_write_cache_is_that_of_the_drive_under_a_folder_or_a_device(doctor, rig, kind):
    disk = rig.disk()
    rig.set_write_cache(disk.device, kind)
    for path in (disk.path, disk.device):
        assert (check := doctor(path)["write_cache"]).startswith(f"ok: {kind}")
        assert ("FUA" in check) == (kind == "write back")
    assert "names no drive" in doctor(rig.mount("-t", "tmpfs", "none"))["write_cache"]


@needs_huge_pages
def test_shared_memory_has_huge_pages_once_the_cure_is_applied(doctor, rig, path, monkeypatch):
    if diagnosis._selected_mode(HUGE_PAGES / "shmem_enabled") in ("force", "deny"):
        pytest.skip("this host overrules the mount")
    monkeypatch.setattr(diagnosis, "_SHARED_MEMORY", rig.mount("-t", "tmpfs", "none"))
    message, _, cure = doctor(path)["shared_memory"].partition("; as root: ")
    assert "has no huge pages" in message
    tool(*cure.split())
    assert "has huge pages" in doctor(path)["shared_memory"]


def test_ramfs_is_memory_and_has_no_o_direct(doctor, rig):
    checks = doctor(rig.mount("-t", "ramfs", "none") / "kv")
    assert checks["direct_io"].startswith("warning: O_DIRECT is refused")
    assert checks["file_system"].startswith("warning: ramfs is memory")


def test_read_only_mount_is_not_called_ok(doctor, rig):
    checks = doctor(rig.mount("-t", "tmpfs", "-o", "ro", "none") / "kv")
    assert checks["direct_io"].startswith("unknown: cannot make a file there (Read-only")


@pytest.mark.skipif(not shutil.which("mkfs.btrfs"), reason="needs btrfs-progs")
def test_btrfs_is_copy_on_write_until_the_cure_is_applied(doctor, rig, tmp_path):
    truncate(image := tmp_path / "btrfs", 128 * MIB)
    tool("mkfs.btrfs", "-q", image)
    (folder := rig.mount(rig.loop(image=image)) / "kv").mkdir()
    assert doctor(folder)["file_system"].startswith("warning: btrfs is copy-on-write")
    tool("chattr", "+C", folder)
    kvflash.open_sync(folder, "4MiB").close()
    assert doctor(folder)["file_system"].startswith("ok: btrfs")


def test_fuse_is_named_also_through_a_link_and_no_file_is_left(doctor, rig, tmp_path):
    (tmp_path / "link").symlink_to((flaky := rig.flaky()).path)
    assert "runs in user space" in doctor(tmp_path / "link" / "kv")["file_system"]
    assert os.listdir(flaky.backing) == []


def test_network_file_system_is_named(doctor, path, monkeypatch):
    monkeypatch.setattr(diagnosis, "_mount_of", lambda _: ["nfs4", "host:/kv", "rw"])
    assert doctor(path)["file_system"].startswith("warning: nfs4 is a network file system")


@needs_liburing
def test_refused_io_uring_names_seccomp(path):
    check = doctor_after(refusing(425, errno.EPERM), path)["io_uring"]
    assert check.startswith("warning: io_uring was refused")
    assert "seccomp" in check


@needs_liburing
def test_memlock_is_a_warning_exactly_where_it_costs_rings(path):
    checks = doctor_after(under_memlock(0), path)
    assert checks["memlock"].startswith("warning") == ("ulimit -l" in checks["io_uring"])
    assert doctor_after(under_memlock(4 * MIB), path)["memlock"].startswith("ok")


@needs_liburing
def test_low_memlock_says_how_many_processes_fit_on_a_kernel_that_counts_rings(
    doctor, path, monkeypatch
):
    def refusal():
        return errno.ENOMEM * (resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] == 0)

    monkeypatch.setattr(diagnosis, "ring_refusal", refusal)
    monkeypatch.setattr(diagnosis, "rings_per_drive", lambda: 2)
    before, low = resource.getrlimit(resource.RLIMIT_MEMLOCK), 16 * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (low, before[1]))
    try:
        assert "at most 4 get io_uring" in doctor(path)["memlock"]
        assert resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] == low
    finally:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, before)


@needs_huge_pages
def test_huge_pages_that_a_parent_turned_off(doctor, path):
    prctl, set_thp_disable = ctypes.CDLL(None).prctl, 41
    assert prctl(set_thp_disable, 1, 0, 0, 0) == 0
    try:
        assert doctor(path)["huge_pages"].startswith("warning: are off")
    finally:
        prctl(set_thp_disable, 0, 0, 0, 0)


@needs_root
@needs_huge_pages
def test_huge_pages_that_the_host_turned_off(path, tmp_path):
    (tmp_path / "enabled").write_text("always madvise [never]\n")
    script = f'mount --bind "$0" {HUGE_PAGES} && exec "$@"'
    wrapper = ["unshare", "--mount", "sh", "-c", script, tmp_path]
    if subprocess.run([*wrapper, "true"]).returncode:
        pytest.skip("cannot make a mount namespace here")
    assert f"echo madvise > {HUGE_PAGES}/enabled" in doctor_after("", path, wrapper)["huge_pages"]


def test_path_stays_text_and_one_that_cannot_be_a_store_is_refused(tmp_path, capsys):
    main(["doctor", f"{tmp_path}/a\x1b[2Jb"])
    assert r'a\u001b[2Jb": ' in (out := capsys.readouterr().out)
    assert "\x1b" not in out
    (tmp_path / "notes").touch()
    assert main(["doctor", str(tmp_path)]) == 1
    assert "holds other files" in capsys.readouterr().err
