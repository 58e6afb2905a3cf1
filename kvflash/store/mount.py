"""From paths to recovered drives."""

import contextlib
import secrets

from kvflash import _native
from kvflash.core.errors import CapacityError, Error
from kvflash.core.units import GIB, format_size
from kvflash.io.device import Opener
from kvflash.log import files
from kvflash.log.drive import Drive
from kvflash.log.layout import Geometry, Superblock
from kvflash.log.superblock import read_copies
from kvflash.store.options import Options

DEFAULT_CAPACITY_BYTES = 10 * GIB


def mount(options: Options, index: _native.Index) -> list[Drive]:
    """Opens or makes the drives and fills `index` from them. Blocks."""
    if len(options.paths) > 1:
        raise ValueError("a store has one path")
    opener = Opener(options.ioengine, options.deadline_s)
    (path,) = options.paths
    try:
        with contextlib.ExitStack() as undo:
            if log := files.find_log(path):
                device = opener.open(log)
                undo.callback(device.close)
                superblock = read_copies(device).current
                if options.capacity_bytes not in (None, superblock.capacity_bytes):
                    raise CapacityError(
                        f"{path} has a capacity of {format_size(superblock.capacity_bytes)}"
                    )
                files.restore_size(device, superblock)
            else:
                capacity = options.capacity_bytes or DEFAULT_CAPACITY_BYTES
                if capacity > (free := files.free_bytes(path)):
                    raise files.no_space(path, capacity, free)
                superblock = Superblock(
                    secrets.token_bytes(16), secrets.randbits(64), capacity, Geometry.plan(capacity)
                )
                device, superblock = files.create_log(opener, path, superblock)
                undo.callback(device.close)
            drive = Drive(device, superblock, index)
            drive.update(clean=False)
            drive.recover(heal=True)
            index.finish_restore()
            drive.commit()
            undo.pop_all()
            return [drive]
    except OSError as error:
        raise Error(f"cannot open {path}: {error.strerror}") from error
