"""The labels that every block of a transformers model gets."""

import hashlib
from typing import Any

from kvflash.core.labels import MOST_VALUE_BYTES, Labels
from kvflash.paged.tenants import with_labels


def model_labels(model: Any, labels: Labels | None) -> Labels:
    name = getattr(model.config, "name_or_path", "") or type(model).__name__
    return with_labels({"engine": "transformers", "model": _shortened(str(name))}, labels)


def _shortened(name: str) -> str:
    """A digest keeps long names apart, and the end of a path says the most."""
    raw = name.encode("utf-8", "surrogatepass")
    if len(raw) <= MOST_VALUE_BYTES:
        return name
    start = f"{hashlib.sha256(raw).hexdigest()[:16]}..."
    return start + raw[len(start) - MOST_VALUE_BYTES :].decode("utf-8", "ignore")
