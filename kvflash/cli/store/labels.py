"""Labels at a terminal."""

import difflib
import json
import re
from collections.abc import Collection, Mapping

from kvflash.cli.failures import CommandError
from kvflash.core.labels import LabelUsage, Selector

_PLAIN = re.compile(r"[\w./@:+-]+")


def format_labels(labels: Mapping[str, str | None]) -> str:
    parts = (
        f"without {quoted(name)}" if value is None else f"{quoted(name)}={quoted(value)}"
        for name, value in labels.items()
    )
    return ", ".join(parts) or "no labels"


def label_names(usage: list[LabelUsage]) -> set[str]:
    return {name for row in usage for name in row.labels}


def similar_name(name: str, known: Collection[str]) -> str | None:
    """The known name that `name` may be a mistyping of."""
    folded = {each.casefold(): each for each in sorted(known)}
    close = difflib.get_close_matches(name.casefold(), folded, n=1, cutoff=0.8)
    return folded[close[0]] if close else None


def describe_unknown(name: str, known: Collection[str]) -> str:
    if similar := similar_name(name, known):
        hint = f"did you mean {quoted(similar)}?"
    else:
        hint = "`kvflash stat` lists the store's labels"
    return f"no block has a label named {quoted(name)}; {hint}"


def check_without(selector: Selector, known: Collection[str]) -> None:
    """Refuses `--without` a name that the store's labels lack, which would spare no block."""
    for name, value in selector.items():
        if value is None and known and name not in known:
            raise CommandError(
                f"--without {quoted(name)} would spare no block, so nothing was changed: "
                + describe_unknown(name, known)
            )


def quoted(text: str) -> str:
    """Quotes all but plain words, so that no text can move the cursor or pass for another label."""
    if _PLAIN.fullmatch(text):
        return text
    return json.dumps(text, ensure_ascii=not text.isprintable())
