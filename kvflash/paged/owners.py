"""Labels spilled pages with their pool's process, and purges those whose process has died.

An owner is `scope-pid-start-pool`. Processes of one scope (a boot, a PID namespace and a user) see
each other in /proc, where the start time tells a process from a later one with its number.
"""

import hashlib
import os
import secrets
from collections import Counter
from pathlib import Path

from kvflash.client.interface import BlockStore
from kvflash.core.errors import Error, StoreClosedError

OWNER_LABEL = "spill_owner"


def new_owner() -> str:
    return f"{_scope()}-{os.getpid()}-{_start_time('self')}-{secrets.token_hex(4)}"


def purge_dead_owners(store: BlockStore) -> None:
    """Purges the spilled pages of processes that have died.

    In a race, it may take a live owner in another container or on another host for dead. That
    owner then recomputes its pages.
    """
    scope, stored = _scope(), _bytes_by_owner(store)
    if not stored:
        return
    pinned_bytes = store.stats().pinned_bytes
    # An owner's pages may be freed, or put, between any two of these calls.
    for owner, stored_bytes in (stored & _bytes_by_owner(store)).items():
        match owner.split("-"):
            case [its_scope, pid, start, _] if its_scope == scope and pid.isdecimal():
                is_dead = _start_time(pid) != start
            case _:  # Not visible in /proc. If it lived, all of its pages would be pinned.
                is_dead = stored_bytes > pinned_bytes
        if is_dead:
            store.purge({OWNER_LABEL: owner})


def _bytes_by_owner(store: BlockStore) -> Counter[str]:
    stored: Counter[str] = Counter()
    try:
        rows = store.usage()
    except StoreClosedError:
        raise
    except Error:  # A server or a node is away. The next pool purges what this one cannot see.
        rows = []
    for usage in rows:
        if OWNER_LABEL in usage.labels:
            stored[usage.labels[OWNER_LABEL]] += usage.stored_bytes
    return stored


def _scope() -> str:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        scope = f"{boot} {Path('/proc/self/ns/pid').readlink()} {os.getuid()}"
    except OSError:
        return secrets.token_hex(8)
    return hashlib.sha256(scope.encode()).hexdigest()[:16]


def _start_time(pid: str) -> str | None:
    """None if the process has ended."""
    try:
        state, *fields = Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return None if state in b"ZX" else fields[18].decode()
