"""The options of a server as JSON, and their conflicts with those of a client that joins."""

from typing import Any, TypeAlias

from kvflash.core.errors import CapacityError
from kvflash.core.units import format_size
from kvflash.server.sockets import identity
from kvflash.volume.options import Options

Settings: TypeAlias = dict[str, Any]
"""The arguments of `open`."""


def settings_of(options: Options) -> Settings:
    return {
        "paths": [str(path) for path in options.paths],
        "capacity": options.capacity_bytes,
        "resize": options.resize,
        "policy": options.policy,
        "retention": options.retention_s,
        "write_budget": options.write_budget,
        "compress": options.compress,
        "deadline_s": options.deadline_s,
        "ioengine": options.ioengine,
    }


def options_of(settings: Settings) -> Options:
    given: Any = dict(settings)
    return Options.parse(given.pop("paths"), given.pop("capacity"), given)


def check_conflicts(options: Options, server: dict[str, Any]) -> None:
    """`server` is its reply to HELLO. An option that the client leaves out is the server's."""
    theirs: Settings = server["settings"]
    who = f"the running server (process {server['pid']})"
    for path in options.paths:
        known = identity(path) in server["identities"] or str(path) in theirs["paths"]
        if not known:
            raise ValueError(
                f"paths has {path}, but {who} has only {', '.join(theirs['paths'])}; "
                "`kvflash drive add` gives it another"
            )
    if options.capacity_bytes not in (None, theirs["capacity"]) and not options.resize:
        raise CapacityError(
            f"capacity is {_size(options.capacity_bytes)}, but {who} has "
            f"{_size(theirs['capacity'])}; leave capacity out, or run `kvflash resize`"
        )
    for name, own, show in [
        ("policy", options.policy if options.has_own_policy else None, repr),
        ("retention", options.retention_s, "{:.15g} s".format),
        ("write_budget", options.write_budget, _size),
    ]:
        if own not in (None, theirs[name]):
            other = "none" if theirs[name] is None else show(theirs[name])
            raise ValueError(
                f"{name} is {show(own)}, but {who} has {other}; leave {name} out, or let "
                "`kvflash serve` take over with the new value"
            )


def _size(nbytes: Any) -> str:
    return nbytes if isinstance(nbytes, str) else f"{format_size(nbytes)} ({nbytes} bytes)"
