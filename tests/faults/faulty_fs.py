"""A FUSE file system that fails on demand: `faulty_fs.py BACKING SWITCHES MOUNT_POINT`.

It passes all through to BACKING. While SWITCHES holds a file such as `read.eio` or `sync.hang`,
each call of that kind fails or waits. A call that waits leaves the file `holding`. With a number
after that name, only the calls of that process do.
"""

import errno
import os
import sys
import time
from pathlib import Path

import mfusepy


class FaultyFs(mfusepy.Operations):
    use_ns = True

    def __init__(self, backing, switches):
        self._backing = backing
        self._switches = Path(switches)

    def _is_on(self, fault):
        caller = mfusepy.fuse_get_context()[2]
        return (self._switches / fault).exists() or any(
            Path(f"/proc/{switch.suffix[1:]}/task/{caller}").exists()
            for switch in self._switches.glob(f"{fault}.*")
        )

    def _obey(self, call):
        while self._is_on(f"{call}.hang"):
            (self._switches / "holding").touch()
            time.sleep(0.02)
        if self._is_on(f"{call}.eio"):
            raise mfusepy.FuseOSError(errno.EIO)

    def read(self, path, size, offset, fh):
        self._obey("read")
        return os.pread(fh, size, offset)

    def write(self, path, data, offset, fh):
        self._obey("write")
        return os.pwrite(fh, data, offset)

    def fsync(self, path, datasync, fh):
        self._obey("sync")
        return 0

    def getattr(self, path, fh=None):
        status = os.lstat(self._backing + path) if path else os.fstat(fh)
        fields = ("st_mode", "st_size", "st_blocks", "st_nlink", "st_uid", "st_gid")
        return {field: getattr(status, field) for field in fields}

    def readdir(self, path, fh):
        return [".", "..", *os.listdir(self._backing + path)]

    def open(self, path, flags):
        return os.open(self._backing + path, os.O_RDWR)

    def release(self, path, fh):
        os.close(fh)
        return 0


if __name__ == "__main__":
    backing, switches, point = sys.argv[1:]
    mfusepy.FUSE(FaultyFs(backing, switches), point, foreground=True)
