"""What `resize` and `drive` share: making a change to a live or a closed store, and its report."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kvflash.cli.failures import CommandError
from kvflash.cli.store.existing import explaining_in_use, find_server, folders_of, has_drive
from kvflash.client.control import change_closed
from kvflash.core.units import format_size
from kvflash.volume.survey import describe_store

_DRIVE_FIELDS = ("path", "capacity_bytes", "failure")


def change_store(paths: Sequence[Path], request: dict[str, Any], as_json: bool) -> None:
    """`request` is as for `kvflash.server.changes.Change`."""
    paths = folders_of(paths)
    named = [Path(path) for name in ("add", "remove") for path in request.get(name, ())]
    others = [path for path in paths if path not in named]
    live = find_server(others if any(map(has_drive, others)) else paths)
    if live is None:
        before = describe_store(list(filter(has_drive, others)) or list(filter(has_drive, paths)))
        _check(before, others, bool(named))
        with explaining_in_use():
            after = describe_store(list(filter(has_drive, change_closed(paths, request))))
    else:
        with live:
            _check(before := live.describe(), others, bool(named))
            live.change(request)
            after = live.describe()
    drives = [{name: drive[name] for name in _DRIVE_FIELDS} for drive in after["drives"]]
    if as_json:
        fields = {name: after[name] for name in ("capacity_bytes", "blocks", "stored_bytes")}
        print(json.dumps(fields | {"drives": drives}))
        return
    old, new = (format_size(each["capacity_bytes"]) for each in (before, after))
    is_same = before["capacity_bytes"] == after["capacity_bytes"]
    print(f"capacity  {new}, {'as before' if is_same else f'was {old}'}")
    print(f"blocks    {after['blocks']}, {format_size(after['stored_bytes'])}")
    for drive in drives:
        state = drive["failure"] or format_size(drive["capacity_bytes"])
        print(f"drive     {drive['path']}: {state}")
    if not is_same:
        print(
            f"An engine that gives a capacity must give {after['capacity_bytes']} bytes from now."
        )
    if {drive["path"] for drive in before["drives"]} ^ {drive["path"] for drive in drives}:
        print("List these paths in each engine's options before its next start.")


def _check(store: dict[str, Any], paths: Sequence[Path], changes_drives: bool) -> None:
    known = {drive["path"] for drive in store["drives"]}
    unknown = [path for path in paths if not has_drive(path) and str(path) not in known]
    if len(unknown) > store["missing_drives"]:
        raise CommandError(f"{unknown[-1]} holds no drive of the store; leave it out")
    # An absent drive would lose its share of the capacity but not its file, so the store's files
    # together would exceed the capacity.
    if (away := store["missing_drives"] + store["failed_drives"]) and not changes_drives:
        raise CommandError(
            f"the store has {away} more drives, which are away or do not work; first bring them "
            "back or replace them with `kvflash drive add`, or use `kvflash drive remove`"
        )
