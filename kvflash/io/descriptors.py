"""Keeps the store's file descriptors apart from the standard streams."""

import contextlib
import os


def reserve_standard_streams() -> None:
    """Opens /dev/null on each of the descriptors 0, 1 and 2 that is closed.

    Call it before making a descriptor. The kernel gives out the lowest free number, so in a daemon
    that has closed its streams, a later `print` would otherwise write into a drive or a socket.
    """
    with contextlib.suppress(OSError):  # If no descriptor is free, then these three are not.
        while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
            os.set_inheritable(fd, True)
        os.close(fd)
