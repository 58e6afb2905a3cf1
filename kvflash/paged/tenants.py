"""A request's own salt and labels, over those of the wrapper or the pool that serves it."""

from dataclasses import replace

from kvflash.core.keys import Namespace
from kvflash.core.labels import Labels, pack_labels


def with_salt(namespace: Namespace, salt: str | None) -> Namespace:
    return namespace if salt is None else replace(namespace, salt=salt)


def with_labels(base: Labels, labels: Labels | None) -> Labels:
    """A copy of both, in which `labels` win. Raises now what a later put would."""
    if labels is None:
        return base
    pack_labels(labels)
    merged = {**base, **labels}
    try:
        pack_labels(merged)
    except ValueError as error:
        raise ValueError(f"{error}; that counts {', '.join(map(repr, base))} too") from None
    return merged
