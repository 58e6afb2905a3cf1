"""Labels at a terminal."""

import json
import re
from collections.abc import Mapping

_PLAIN = re.compile(r"[\w./@:+-]+")


def format_labels(labels: Mapping[str, str | None]) -> str:
    parts = (
        f"without {_quoted(name)}" if value is None else f"{_quoted(name)}={_quoted(value)}"
        for name, value in labels.items()
    )
    return ", ".join(parts) or "no labels"


def _quoted(text: str) -> str:
    """No text can move the cursor, or pass for another label."""
    if _PLAIN.fullmatch(text):
        return text
    return json.dumps(text, ensure_ascii=not text.isprintable())
