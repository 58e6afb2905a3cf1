"""A server that a client starts: its process, and its log."""

import contextlib
import hashlib
import json
import logging
import logging.handlers
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

from kvflash.core.errors import Error
from kvflash.io.descriptors import reserve_standard_streams
from kvflash.server.settings import Settings
from kvflash.server.sockets import is_own_file, is_owner

_MAX_LOG_BYTES = 1 << 20
# After the fork it is nobody's child, so it outlives an engine that ends its whole process tree.
_PROGRAM = """import json, os, sys
if os.fork(): os._exit(0)
sys.path[:] = json.loads(os.environ.pop("KVFLASH_SYS_PATH"))
from kvflash.server.server import run_started
run_started(*sys.argv[2:])"""


def start_server(settings: Settings) -> tuple[socket.socket, Path]:
    """Gives a connection to the new process, and its log. It ends if there is a server already."""
    reserve_standard_streams()
    ours, theirs = socket.socketpair()
    log = _log_path(settings["paths"][0])
    environment = os.environ | {
        "KVFLASH_SYS_PATH": json.dumps([os.path.abspath(each) for each in sys.path]),
        "OPENBLAS_NUM_THREADS": "1",
    }
    arguments = ["kvflash-server", json.dumps(settings), str(theirs.fileno()), str(log)]
    try:
        with theirs, open(log, "ab") as output:
            subprocess.run(
                [sys.executable, "-c", _PROGRAM, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                cwd="/",
                env=environment,
                start_new_session=True,
                check=False,
            )
    except OSError as error:
        ours.close()
        raise Error(f"cannot start a server for {settings['paths'][0]}: {error}") from error
    return ours, log


def log_to(log: str) -> None:
    """Sets up the new process: unblocks its signals, and sends its log to this file."""
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    handler = logging.handlers.RotatingFileHandler(
        log, maxBytes=_MAX_LOG_BYTES, backupCount=1, delay=True
    )
    logging.basicConfig(format="%(asctime)s [%(process)d] %(message)s", handlers=[handler])
    logging.getLogger("kvflash").setLevel(logging.INFO)


def _log_name(path: str) -> str:
    digest = hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()
    return f"server-{digest[:12]}.log"


def _log_path(path: str) -> Path:
    """The first place that can take the log. Not the store's folder, whose capacity is a cap."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    temporary = os.environ.get("TMPDIR") or "/tmp"
    for folder in (Path(state, "kvflash"), Path(temporary, f"kvflash-{os.geteuid()}")):
        log = folder.absolute() / _log_name(path)
        # It may be read-only, or out of inodes or of space.
        with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
            log.parent.mkdir(0o700, parents=True, exist_ok=True)
            cleanup.callback(os.close, fd := os.open(folder, os.O_DIRECTORY))
            # Another user may have made a link that leads to one of our folders.
            is_trusted = not folder.is_symlink() or is_owner(folder.lstat().st_uid, [])
            if is_trusted and is_own_file(fd):
                with open(log, "ab", buffering=0) as output:
                    output.write(b"\n")  # It also parts this server's lines from the last one's.
                return log
    return Path(os.devnull)
