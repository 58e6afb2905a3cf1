"""Checks that an engine's release has the methods and fields that an adapter relies on."""

from collections.abc import Mapping


def missing_attributes(needed: Mapping[type, str]) -> list[str]:
    """`needed` gives each class's names, separated by spaces. The result is for `require`."""
    return [
        f"{owner.__name__}.{name}"
        for owner, names in needed.items()
        for name in names.split()
        if not hasattr(owner, name) and name not in getattr(owner, "__dataclass_fields__", ())
    ]
