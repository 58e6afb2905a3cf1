"""The `model` label, which is the same for one name under every engine."""

import hashlib

from kvflash.core.labels import MAX_VALUE_BYTES


def model_label(name: str) -> str:
    """A name too long for a label keeps its end, after a hash that tells it from others."""
    raw = name.encode("utf-8", "surrogatepass")
    if len(raw) <= MAX_VALUE_BYTES:
        return name
    start = f"{hashlib.sha256(raw).hexdigest()[:16]}..."
    return start + raw[len(start) - MAX_VALUE_BYTES :].decode("utf-8", "ignore")
