"""A disk that remembers what has been synced, and can say what a power loss would leave.

The store does real I/O on real files. Payload bypasses `Device.write`, so the disk looks at the
files themselves: what a file holds when a sync begins is durable when it returns.
"""

import contextlib
import os
import shutil
import sys
import threading
from dataclasses import dataclass
from unittest import mock

import numpy as np

from kvflash.io.device import Opener
from kvflash.log import files

SECTOR, PAGE = 512, 4096
NOISE = b"garbled!" * (SECTOR // 8)


@dataclass(frozen=True, eq=False)
class Contents:
    durable: bytes
    written: bytes

    def after_power_loss(self, rng):
        """Each unsynced page is lost, kept, torn between sectors, or has a sector of noise."""
        size = len(self.durable if rng.random() < 0.5 else self.written)
        old = _pages(self.durable[:size].ljust(size, b"\0"))
        new = _pages(self.written[:size] + old.tobytes()[len(self.written) :])
        image = old.copy()
        odds = rng.dirichlet([0.6, 0.6, 0.4, 0.3])  # So some crashes keep or lose nearly all.
        for page in np.flatnonzero((old != new).any(axis=(1, 2))):
            fate = ("lost", "kept", "torn", "noise")[rng.choice(4, p=odds)]
            landed = rng.random(PAGE // SECTOR) < {"lost": 0, "kept": 1}.get(fate, 0.5)
            image[page, landed] = new[page, landed]
            if fate == "noise":
                image[page, rng.integers(PAGE // SECTOR)] = np.frombuffer(NOISE, np.uint64)
        return settled(image.tobytes())


def settled(data):
    return Contents(data, data)


def _pages(data):
    return np.frombuffer(data, np.uint64).reshape(-1, PAGE // SECTOR, SECTOR // 8)


@dataclass(frozen=True)
class Folder:
    """File names with their contents. `durable` is None until the folder's own name is synced."""

    durable: dict | None
    written: dict


def after_power_loss(image, rng):
    """An image maps names to folders. As it is, it stands for a kill, which loses no write."""
    left = {}
    for name, folder in sorted(image.items()):
        names = folder.durable if rng.random() < 0.5 else folder.written
        if names is not None:
            kept = {file: names[file].after_power_loss(rng) for file in sorted(names)}
            left[name] = Folder(kept, kept)
    return left


def synced(image):
    kept = {
        name: {file: settled(contents.written) for file, contents in folder.written.items()}
        for name, folder in image.items()
    }
    return {name: Folder(names, names) for name, names in kept.items()}


def unpack(image, root):
    shutil.rmtree(root, ignore_errors=True)
    root.mkdir()
    for name, folder in image.items():
        (root / name).mkdir()
        for file, contents in folder.written.items():
            (root / name / file).write_bytes(contents.written)


class _File:
    """Its descriptor follows it through renames, and keeps its inode number from being reused."""

    def __init__(self, durable, fd=None):
        self.durable, self.fd = durable, fd

    def read(self):
        return self.durable if self.fd is None else os.pread(self.fd, os.fstat(self.fd).st_size, 0)


class Disk:
    """Holds the folders under `root`, and calls `at_risk` wherever a crash could matter.

    `skipped` names a function, and which of the syncs in each call of it do nothing.
    """

    def __init__(self, root, image, at_risk, skipped=(None, ())):
        self.root, self.at_risk, self.skipped = root, at_risk, skipped
        self.lock = threading.RLock()
        self._files = {}
        self._caller = threading.local()
        unpack(image, root)
        known = {}
        for name, folder in image.items():
            for file, contents in folder.written.items():
                known[contents] = self.file(root / name / file)
                known[contents].durable = contents.durable
        self._rooted = {name for name, folder in image.items() if folder.durable is not None}
        self._names = {
            name: {n: known.get(c) or _File(c.durable) for n, c in (folder.durable or {}).items()}
            for name, folder in image.items()
        }

    @contextlib.contextmanager
    def attached(self):
        real_open = Opener.open

        def open_device(opener, path, **options):
            return _Device(real_open(opener, path, **options), self)

        try:
            with (
                mock.patch.object(Opener, "open", open_device),
                mock.patch.object(files, "sync_directory", self._sync_directory),
            ):
                yield self
        finally:
            for file in self._files.values():
                os.close(file.fd)

    def file(self, path):
        if (inode := path.stat().st_ino) not in self._files:
            self._files[inode] = _File(b"", os.open(path, os.O_RDONLY))
        return self._files[inode]

    def image(self):
        seen = {}

        def look(names):
            for file in set(names.values()) - seen.keys():
                seen[file] = Contents(file.durable, file.read())
            return {name: seen[file] for name, file in names.items()}

        with self.lock:
            return {
                path.name: Folder(
                    look(self._names.get(path.name, {})) if path.name in self._rooted else None,
                    look(self._listing(path)),
                )
                for path in self.root.iterdir()
            }

    def skips(self, frame):
        function, numbers = self.skipped
        if frame.f_code.co_name != function:
            return False
        caller = self._caller
        caller.number = caller.number + 1 if getattr(caller, "frame", None) is frame else 0
        caller.frame = frame
        return caller.number in numbers

    def _listing(self, directory):
        return {path.name: self.file(path) for path in directory.iterdir()}

    def _sync_directory(self, directory):
        if not directory.is_relative_to(self.root) or self.skips(sys._getframe(1)):
            return
        with self.lock:
            self.at_risk()
            if directory == self.root:
                self._rooted = {path.name for path in directory.iterdir()}
            else:
                self._names[directory.name] = self._listing(directory)


class _Device:
    def __init__(self, real, disk):
        vars(self).update(_real=real, _disk=disk, _file=disk.file(real.path))

    def __getattr__(self, name):
        return getattr(self._real, name)

    def __setattr__(self, name, value):
        setattr(self._real, name, value)

    def write(self, offsets, data):
        with self._disk.lock:
            self._real.write(offsets, data)

    def sync(self):
        if not self._disk.skips(sys._getframe(1)):
            with self._disk.lock:
                self._settle()

    def resize(self, size):
        with self._disk.lock:
            self._real.resize(size)
            self._settle()

    def _settle(self):
        written = self._file.read()
        if written != self._file.durable:
            self._disk.at_risk()
            self._file.durable = written
