"""LMCache's keys as the adapter holds and reports them: with the identity in the chunk's hash.

The identity arrives in the salt. But LMCache counts usage and enforces quotas by salt, and deletes
the objects of a salt that has no quota. So the adapter gives each key its client's salt back:

    hash = "kvflash" and a zero byte, the identity in 24 bytes, LMCache's hash of the chunk

LMCache passes such keys back when it deletes, and they are not converted again. A key that has no
identity is left unchanged if a `namespace` is set. The stored objects' names are made of these
keys.
"""

import functools
import hashlib
import logging
import operator
import os
from collections.abc import Iterable
from typing import NamedTuple

from lmcache.v1.distributed.api import ObjectKey

from kvflash.adapters.backend import Settings
from kvflash.adapters.lmcache import salts

logger = logging.getLogger("kvflash")

_MARK = b"kvflash\0"
_FIELDS = ("chunk_hash", "model_name", "kv_rank", "object_group_id", "cache_salt")
# From LMCache 0.5.7, a key runs Python for each of its fields, but the key's `identity` does not.
_OWNER = "identity." if "identity" in ObjectKey.__dataclass_fields__ else ""
_fields_of = operator.attrgetter(*(_OWNER + field for field in _FIELDS))


class Key(NamedTuple):
    """Its fields are the arguments of LMCache's `ObjectKey`."""

    digest: bytes
    model: str
    rank: int
    group: int
    salt: str


def for_lmcache(keys: Iterable[Key]) -> list[ObjectKey]:
    return [ObjectKey(*key) for key in keys]


class KeyReader:
    """Turns LMCache's keys into the adapter's. Any thread may call.

    KV whose origin is unknown gets an identity that only this run of this server has.
    """

    def __init__(self, settings: Settings) -> None:
        self._has_namespace = bool(settings.namespace)
        self._is_shared = not settings.is_local
        self._run = os.urandom(16)
        self._warn = functools.cache(logger.warning)

    def read(self, keys: Iterable[ObjectKey]) -> list[Key]:
        split, read = functools.cache(self._split), []
        for digest, model, rank, group, salt in map(_fields_of, keys):
            if not digest.startswith(_MARK):
                prefix, salt = split(salt)
                digest = prefix + digest
            read.append(Key(digest, model, rank, group, salt))
        return read

    def _split(self, salt: str) -> tuple[bytes, str]:
        """What goes in front of the hash, and the client's salt."""
        identity, is_multi_server, client = salts.parse(salt)
        if is_multi_server and self._is_shared:
            self._warn(
                "kvflash: no restart or other server will hit on the KV of an engine with several "
                "lmcache.mp.server_urls, because its servers give different ranks the same keys. "
                'To keep it, give each server a "path" of its own, and "shared": false'
            )
        elif identity:
            return _MARK + identity, client
        elif self._has_namespace:
            return b"", client
        else:
            self._warn(
                "kvflash: no restart or other server will hit on KV from an engine that does not "
                'say which weights it runs. To keep it, add "kv_connector_module_path": '
                '"kvflash.adapters.lmcache" to vLLM\'s --kv-transfer-config. For another engine, '
                'add "namespace": "NAME" to adapter_params, and change NAME with the model'
            )
        return _MARK + hashlib.sha256(self._run + identity).digest()[:24], client
