"""What the adapter knows of a key's request, from the `lmcache.` entries of its settings."""

from typing import NamedTuple

from lmcache.v1.distributed.api import ObjectKey

from kvflash.adapters.wishes import Wishes

REQUEST_HINT = "lmcache.hint.kvflash_request"
"""From the connector: the tokens in a chunk, the seconds to keep, and `digests_of` the identity.

Only one request in a minute has the digests.
"""


class Request(NamedTuple):
    tenant: object = None
    chunk_tokens: int = 0
    wishes: Wishes = Wishes()
    digests: dict[str, str] | None = None


def setting_of(key: ObjectKey, name: str) -> object:
    """None if the key has no such entry. Before LMCache 0.5.7, no key has any."""
    return getattr(key, "extra_attributes", {}).get(name)


def request_of(key: ObjectKey) -> Request:
    tenant = setting_of(key, "lmcache.tenant")
    match setting_of(key, REQUEST_HINT):
        case [int(chunk_tokens), keep_s, dict() | None as digests] if 0 < chunk_tokens < 2**20:
            return Request(tenant, chunk_tokens, Wishes.of({"keep": keep_s}), digests)
    return Request(tenant)
