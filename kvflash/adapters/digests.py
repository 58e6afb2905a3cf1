"""A digest of each field of a model's identity, by which `kvflash why` names what has changed."""

import hashlib
import json
from collections.abc import Iterator, Mapping

_MAX_FIELDS, _MAX_NAME_CHARS, _MAX_DEPTH = 2000, 100, 5


def digests_of(facts: Mapping[str, object]) -> dict[str, str]:
    """`facts` are JSON values. A nested field is named with dots."""
    return dict(list(_walk("", facts, 0))[:_MAX_FIELDS])


def _walk(name: str, value: object, depth: int) -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping) and depth < _MAX_DEPTH:
        for key, item in value.items():
            yield from _walk(f"{name}.{key}" if name else str(key), item, depth + 1)
    else:
        text = json.dumps(value, sort_keys=True, default=str)
        yield name[-_MAX_NAME_CHARS:], hashlib.sha256(text.encode()).hexdigest()[:8]
