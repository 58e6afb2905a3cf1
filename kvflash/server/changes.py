"""Changes to a store that need it closed: its capacity, and its set of drives."""

import dataclasses
from typing import Any

from kvflash.store.api import SyncStore
from kvflash.store.local import LocalStore
from kvflash.store.options import Options, parse_capacity


def apply_change(options: Options, change: dict[str, Any]) -> Options:
    """Gives the options that open the store from now on. It blocks."""
    capacity_bytes = parse_capacity(change["capacity"])
    changed = dataclasses.replace(options, capacity_bytes=capacity_bytes, resize=True)
    SyncStore(LocalStore(changed)).close()
    return options
