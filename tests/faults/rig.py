"""Real drives to break: loop devices, ext4 on them, and a FUSE file system."""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support import KIB, MIB, PATIENCE_S, mounted

SIZE = 64 * KIB
DEADLINE_S = 1.0


def deadline_for(fault):
    """Short only where a test waits it out, since a busy disk can miss a short one."""
    return DEADLINE_S if fault.endswith(".hang") else PATIENCE_S


def tool(*command):
    if not shutil.which(command[0]):
        pytest.skip(f"needs {command[0]}")
    return subprocess.check_output(list(map(str, command)), text=True).strip()


def truncate(image, size):
    with open(image, "ab") as file:
        file.truncate(size)


class Disk:
    """ext4 on a loop device."""

    def __init__(self, image, device, point):
        self.image, self.device, self.point = image, device, point
        self.path = point / "kv"

    def vanish(self):
        truncate(self.image, 0)
        tool("losetup", "--set-capacity", self.device)

    @contextlib.contextmanager
    def frozen(self):
        assert self.point.is_mount()  # Or it would freeze the file system that the tests run on.
        tool("fsfreeze", "--freeze", self.point)
        try:
            yield
        finally:
            tool("fsfreeze", "--unfreeze", self.point)


class Flaky:
    """A directory that is also reached, as `path`, through a file system that fails on demand."""

    def __init__(self, root):
        self.backing, self.switches, self.path = root / "backing", root / "switches", root / "mount"
        for directory in (self.backing, self.switches, self.path):
            directory.mkdir(parents=True)

    @contextlib.contextmanager
    def failing(self, *faults):
        """Each fault is `read`, `write` or `sync`, and then `.eio` or `.hang`."""
        for fault in faults:
            (self.switches / fault).touch()
        try:
            yield
        finally:
            for fault in faults:
                (self.switches / fault).unlink()

    def is_holding(self):
        return (self.switches / "holding").exists()


class Rig:
    """Makes drives under `root`. `undo` takes them all down."""

    def __init__(self, root, undo):
        if os.geteuid() != 0:
            pytest.skip("needs root, for loop devices and mounts")
        self._root, self._undo, self._count = root, undo, 0

    def _name(self, kind):
        self._count += 1
        return self._root / f"{kind}{self._count}"

    def loop(self, size=32 * MIB, sector_bytes=512, image=None):
        if image is None:
            truncate(image := self._name("image"), size)
        try:
            device = tool("losetup", "--find", "--show", "--sector-size", sector_bytes, image)
        except subprocess.CalledProcessError:
            pytest.skip("cannot make a loop device here")
        self._undo.callback(tool, "losetup", "--detach", device)
        return Path(device)

    def set_write_cache(self, device, kind):
        setting = Path("/sys/block", device.name, "queue/write_cache")
        self._undo.callback(setting.write_text, setting.read_text())  # It outlasts the image.
        setting.write_text(kind)

    def mount(self, *arguments):
        return self._undo.enter_context(mounted(self._name("mount"), *arguments))

    def disk(self, size=32 * MIB, kind="ext4", block_bytes=4096):
        truncate(image := self._name("image"), size)
        tool(f"mkfs.{kind}", "-q", "-m0", f"-b{block_bytes}", image)
        return self._attach(image)

    def after_power_loss(self, disk):
        """A disk with only what had reached the device."""
        return self._attach(shutil.copyfile(disk.image, self._name("image")))

    def _attach(self, image):
        device = self.loop(image=image)
        return Disk(image, device, self.mount(device))

    def flaky(self):
        flaky = Flaky(self._name("flaky"))
        script = Path(__file__).with_name("faulty_fs.py")
        command = [sys.executable, script, flaky.backing, flaky.switches, flaky.path]
        server = self._undo.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE))
        self._undo.callback(subprocess.run, ["umount", "--lazy", flaky.path], capture_output=True)
        self._undo.callback(server.kill)  # Which also ends the calls that it holds.
        while not flaky.path.is_mount():
            if server.poll() is not None:
                pytest.skip(f"needs mfusepy, fuse3 and /dev/fuse: {server.stderr.read()[-100:]}")
            time.sleep(0.01)
        return flaky
