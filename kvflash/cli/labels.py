"""Labels at a terminal."""

import json
import re
from collections.abc import Mapping

_PLAIN = re.compile(r"[\w./@:+-]+")


def format_labels(labels: Mapping[str, str | None]) -> str:
    parts = (
        f"without {quoted(name)}" if value is None else f"{quoted(name)}={quoted(value)}"
        for name, value in labels.items()
    )
    return ", ".join(parts) or "no labels"


def quoted(text: str) -> str:
    """No text can move the cursor, or pass for another label."""
    if _PLAIN.fullmatch(text):
        return text
    return json.dumps(text, ensure_ascii=not text.isprintable())
