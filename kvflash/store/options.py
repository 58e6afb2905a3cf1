"""The options of `open`, checked before anything is touched."""

import difflib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from kvflash.core.units import format_size, parse_duration, parse_size
from kvflash.io.device import IOENGINES
from kvflash.log.layout import LEAST_CAPACITY_BYTES

PathArgument = str | os.PathLike[str]
_MOST_DRIVES = 64
_LONGEST_DEADLINE_S = 1e6


class OpenOptions(TypedDict, total=False):
    ram: int | str
    staging: int | str
    deadline_s: float
    resize: bool
    ioengine: str


_DEFAULTS: dict[str, Any] = {
    "ram": 0,
    "staging": "256MiB",
    "deadline_s": 10,
    "resize": False,
    "ioengine": "auto",
}


@dataclass(frozen=True)
class Options:
    paths: tuple[Path, ...]
    capacity_bytes: int | None
    ram_bytes: int
    staging_bytes: int
    deadline_s: float
    resize: bool
    ioengine: str

    @classmethod
    def parse(cls, paths: Any, capacity: int | str | None, given: OpenOptions) -> "Options":
        for name in given.keys() - _DEFAULTS.keys():
            close = difflib.get_close_matches(name, ["capacity", *_DEFAULTS], n=1)
            hint = f"did you mean {close[0]}?" if close else f"there are {', '.join(_DEFAULTS)}"
            raise TypeError(f"unknown option {name!r}; {hint}")
        values: dict[str, Any] = {**_DEFAULTS, **given}
        if values["ioengine"] not in IOENGINES:
            raise ValueError(
                f"ioengine must be one of {', '.join(IOENGINES)}, not {values['ioengine']!r}"
            )
        return cls(
            paths=parse_paths(paths),
            capacity_bytes=None if capacity is None else parse_capacity(capacity),
            ram_bytes=parse_size(values["ram"], "ram"),
            staging_bytes=parse_size(values["staging"], "staging"),
            deadline_s=min(parse_duration(values["deadline_s"], "deadline_s"), _LONGEST_DEADLINE_S),
            resize=_flag(values["resize"], "resize"),
            ioengine=values["ioengine"],
        )


def parse_capacity(capacity: int | str) -> int:
    nbytes = parse_size(capacity, "capacity")
    if nbytes < LEAST_CAPACITY_BYTES:
        raise ValueError(
            f"capacity must be at least {format_size(LEAST_CAPACITY_BYTES)}, not {capacity!r}"
        )
    return nbytes


def parse_paths(paths: Any) -> tuple[Path, ...]:
    given = paths if isinstance(paths, list | tuple) else [paths]
    if not 1 <= len(given) <= _MOST_DRIVES:
        raise ValueError(f"a store has 1 to {_MOST_DRIVES} paths, not {len(given)}")
    parsed: dict[str, Path] = {}
    for path in given:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"a path must be a str or a Path, not {type(path).__name__}")
        if not os.fspath(path):
            raise ValueError("a path cannot be empty")
        path = Path(os.fsdecode(path)).expanduser().absolute()
        if (real := os.path.realpath(path)) in parsed:
            raise ValueError(f"{parsed[real]} and {path} are the same path")
        parsed[real] = path
    return tuple(parsed.values())


def _flag(value: object, name: str) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value
