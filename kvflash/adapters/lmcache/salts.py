"""The cache salt by which the connector tells LMCache, and the L2 adapter, whose KV an object is.

    salt = "kvflash", "-" or "+", engine, request, "-", client

`engine` and `request` are 24 hex digits each. The first is a digest of the engine's identity, and
the second of the LoRA adapter's version and the client's whole salt. So nothing that a client sends
gives it another's salt. `client` only names the quota that the object counts against.

"+" says that the engine's ranks are divided among several LMCache servers. Each of those numbers
its ranks from 0, so they have different KV under the same keys.
"""

import hashlib
import json
import re

_SALT = re.compile(r"kvflash([-+])([0-9a-f]{48})-(.*)", re.DOTALL)
# LMCache takes 128 characters, and none of these three.
_FITS = re.compile(r"[^@/\\]{0,71}")


def engine_part(facts: object, is_multi_server: bool = False) -> str:
    """The start of all salts of an engine. `facts` is a JSON value."""
    return f"kvflash{'+' if is_multi_server else '-'}{_digest(facts)}"


def make(engine: str, adapter: str | None, client: str) -> str:
    """`engine` is from `engine_part`, and `adapter` is the version of a LoRA adapter."""
    shown = client
    if not (_FITS.fullmatch(client) and client.isprintable()):
        shown = hashlib.sha256(client.encode(errors="surrogatepass")).hexdigest()
    return f"{engine}{_digest([adapter, client])}-{shown}"


def parse(salt: str) -> tuple[bytes, bool, str]:
    """The identity, whether the ranks are divided, and the client's salt.

    The identity is empty if the connector did not make the salt.
    """
    if match := _SALT.fullmatch(salt):
        return bytes.fromhex(match[2]), match[1] == "+", match[3]
    return b"", False, salt


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]
