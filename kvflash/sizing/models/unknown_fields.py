"""Tells, by name, which fields of a config may change the size of the cache."""

import re
from collections.abc import Collection, Mapping
from typing import Any


def _words(*patterns: str) -> re.Pattern[str]:
    return re.compile(rf"(^|_)({'|'.join(' '.join(patterns).split())})(_|$)", re.IGNORECASE)


_SUSPECT = _words(
    r"\w*att(n|ention)s? \w*kv\w* k v keys? values? query caches? \w*heads? m[lqh]a gqa latent",
    r"windows? sliding swa local global sparse [nd]sa moba compress\w* index\w* lightning mixers?",
    r"linear mamba\w* ssm recurren\w* rnn conv kda gdn delta hybrid state memory",
    r"cla yoco shared? sharing reuse loops? ut cycles? repeats? passes layers? blocks? pattern",
)
_HARMLESS = _words(
    # What changes the numbers in a cache, but not how many there are.
    r"bias \w*drop\w* \w*norm\w* ln eps(ilon)? rope nope rotary alibi scal(e|ar|ing)",
    r"gate[ds]? gating sinks? multipliers? temperature softmax clip clamp init\w* std",
    r"\w*cap(ping)? flash impl(ementation)? backend kernels fp32 dtype precision act(ivation)?",
    r"moe experts? router mlp ffn swiglu dense intermediate embeddings? lm vocab loss",
    r"token_(ids?|index) ignore_index top_k use_cache output",
)
# These count even beside a harmless word.
_CERTAIN = _words(r"kv_(shar|reus|compress|source|lora)\w* head_dim (kv|key_value)_heads delta")
_OTHER_MODEL = _words("vision visual image video audio mm mtp nextn quantization auto_map")


def suspect_fields(
    config: Mapping[str, Any], known: Collection[str], layers: int | None
) -> list[str]:
    """The fields, other than the `known`, that are set and look as if they bear on attention.

    A list with an entry for each of the `layers` is suspect too, whatever its name.
    """
    found = []
    for name, value in config.items():
        if not value or _OTHER_MODEL.search(name):
            continue
        if _HARMLESS.search(name) and not _CERTAIN.search(name):
            continue
        per_layer = isinstance(value, list) and 1 < len(value) == layers
        if name not in known and (per_layer or _SUSPECT.search(name)):
            found.append(name)
        elif isinstance(value, dict) and name.endswith(("_config", "_cfg")):
            found += [f"{name}.{inner}" for inner in suspect_fields(value, known, layers)]
    return sorted(found)


def name_fields(names: list[str]) -> str:
    """For a message: a config's own text is quoted, and cut short."""
    more = f" and {len(names) - 12} more" if len(names) > 12 else ""
    return ", ".join(repr(name[:80]) for name in names[:12]) + more
