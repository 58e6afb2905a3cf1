"""From an engine's name for a block to the store's key.

Stored blocks are found by these keys, so the derivation is part of the on-disk format:

    root = SHA-256("kvflash/engine/1", then [engine, namespace, facts] as compact JSON, keys sorted)
    key  = SHA-256(root, name)

A block's stored name is the root's first 16 bytes and then the engine's name for it. That prefix
shows which scope an event belongs to.
"""

import hashlib
import json
from collections.abc import Iterable

from kvflash.core.labels import MAX_BLOCK_NAME_BYTES


class Scope:
    """One kind of KV of one engine. Scopes that differ in any argument share no key."""

    def __init__(self, engine: str, namespace: str, **facts: object) -> None:
        """`facts` are all that changes a block's bytes and is not in its name, as JSON values."""
        text = json.dumps([engine, namespace, facts], sort_keys=True, separators=(",", ":"))
        self.root = hashlib.sha256(b"kvflash/engine/1" + text.encode()).digest()
        self.facts = {"namespace": namespace, **facts}
        self.name_prefix = self.root[:16]

    def key(self, name: bytes) -> bytes:
        return hashlib.sha256(self.root + name).digest()

    def keys(self, names: Iterable[bytes]) -> list[bytes]:
        root, sha256 = self.root, hashlib.sha256
        return [sha256(root + name).digest() for name in names]

    def stored_names(self, names: Iterable[bytes]) -> list[bytes]:
        """For `submit_put`. A block whose name is too long for the store is put without one."""
        prefix = self.name_prefix
        room = MAX_BLOCK_NAME_BYTES - len(prefix)
        return [prefix + name if len(name) <= room else b"" for name in names]
