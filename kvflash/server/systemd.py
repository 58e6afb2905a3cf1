"""Tells systemd how a service is doing, as sd_notify(3) does."""

import logging
import os
import socket

logger = logging.getLogger("kvflash")


def notify(state: str) -> None:
    """Does nothing unless systemd has started this process with `Type=notify`."""
    if not (address := os.environ.get("NOTIFY_SOCKET")):
        return
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.settimeout(1)
            sender.sendto(state.encode(), "\0" + address[1:] if address[0] == "@" else address)
    except OSError as error:
        logger.warning("kvflash: cannot send %s to NOTIFY_SOCKET %r: %s", state, address, error)
