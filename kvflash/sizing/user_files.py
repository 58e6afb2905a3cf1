"""JSON from a user's file, with a limit on nesting that is the same on every Python."""

import json
from typing import Any

MAX_LEVELS = 100
TOO_DEEP = f"it is nested too deeply: the limit is {MAX_LEVELS} levels"


def kind_of(value: object) -> str:
    """Describes a value for an error, without the text in it."""
    kinds: dict[type, str] = {str: "text", list: "a list", dict: "an object"}
    return kinds.get(type(value)) or json.dumps(value)[:60]


def parse_json(text: str | bytes) -> Any:
    """Raises `ValueError`."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    level = [value] if isinstance(value, list | dict) else []
    for _ in range(MAX_LEVELS):
        if not level:
            break
        level = [
            inner
            for outer in level
            for inner in (outer.values() if type(outer) is dict else outer)
            if type(inner) in (list, dict)
        ]
    if level:
        raise ValueError(TOO_DEEP)
    return value
