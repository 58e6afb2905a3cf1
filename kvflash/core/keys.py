"""Block keys: a SHA-256 chain over a prompt, rooted in all that changes the KV's bytes.

Stored blocks are found by these keys, so the derivation is part of the on-disk format:

    root   = SHA-256("kvflash/keys/1", then each field as u64 length + UTF-8 text)
    key[i] = SHA-256(key[i - 1] or root, block i's tokens as i64, block i's extra data)

Integers are little-endian.
"""

import hashlib
import numbers
import operator
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from itertools import takewhile
from typing import Any

import numpy as np

KEY_BYTES = 32
_TEXT_FIELDS = ("model", "dtype", "layout", "adapter", "shard", "codec", "salt")


@dataclass(frozen=True)
class Namespace:
    """Names one kind of KV. Blocks of namespaces that differ in any field never mix."""

    model: str
    """The weights, such as `org/name@revision`."""
    dtype: str
    block_tokens: int
    _: KW_ONLY
    layout: str = ""
    """How a block's bytes are ordered."""
    adapter: str = ""
    shard: str = ""
    """Which part of a parallel model the KV belongs to."""
    codec: str = ""
    salt: str = field(default="", repr=False)
    """A secret of one tenant, so that hit timing tells others nothing of its prompts."""

    def __post_init__(self) -> None:
        for name in _TEXT_FIELDS:
            if not isinstance(value := getattr(self, name), str):
                raise TypeError(f"{name} must be a str, not {type(value).__name__}")
        if not self.model or not self.dtype:
            raise ValueError("model and dtype cannot be empty")
        tokens: object = self.block_tokens
        if isinstance(tokens, bool) or not isinstance(tokens, numbers.Integral):
            raise TypeError(f"block_tokens must be an int, not {type(tokens).__name__}")
        if self.block_tokens < 1:
            raise ValueError(f"block_tokens must be at least 1, got {tokens}")

    def keys(self, token_ids: Any, extra: Mapping[int, bytes] | None = None) -> list[bytes]:
        """The chain of a prompt: one key for each full block.

        `token_ids` is a list, an array or a tensor. `extra` maps a block's number to data that
        its tokens do not show, such as an image's hash; it changes that key and all after it.
        """
        tokens = token_array(token_ids).astype("<i8").tobytes()
        step = 8 * int(self.block_tokens)
        extra = _checked_extra(extra or {}, blocks=-(-len(tokens) // step))
        key, chain = self._root(), []
        for number in range(len(tokens) // step):
            block = tokens[number * step : (number + 1) * step]
            key = hashlib.sha256(key + block + extra.get(number, b"")).digest()
            chain.append(key)
        return chain

    def _root(self) -> bytes:
        digest = hashlib.sha256(b"kvflash/keys/1")
        for text in (str(int(self.block_tokens)), *(getattr(self, n) for n in _TEXT_FIELDS)):
            data = text.encode("utf-8", "surrogatepass")
            digest.update(len(data).to_bytes(8, "little") + data)
        return digest.digest()


def count_leading(flags: Iterable[object]) -> int:
    """How many are true before the first that is false."""
    return len(list(takewhile(bool, flags)))


def common_prefix_length(first: Iterable[object], second: Iterable[object]) -> int:
    """How many leading items two chains, or two lists of tokens, have in common."""
    return count_leading(map(operator.eq, first, second))


def token_array(token_ids: Any) -> np.ndarray:
    """From a list, an array or a tensor, of one dimension or of one row."""
    if isinstance(token_ids, str | bytes):
        raise TypeError("token_ids must be integers, not text; tokenize it first")
    if hasattr(token_ids, "detach"):  # A torch tensor, on any device.
        token_ids = token_ids.tolist()
    tokens = np.asarray(token_ids)
    if tokens.size and tokens.dtype.kind not in "iu":
        raise TypeError(f"token_ids must be a sequence of 64-bit integers, got {tokens.dtype}")
    if tokens.ndim != 1 and not (tokens.ndim == 2 and len(tokens) == 1):
        raise ValueError(f"token_ids must be one list of tokens, got shape {tokens.shape}")
    return tokens.ravel()


def _checked_extra(extra: Mapping[int, bytes], blocks: int) -> Mapping[int, bytes]:
    if not isinstance(extra, Mapping):
        raise TypeError(f"extra must map block numbers to bytes, not {type(extra).__name__}")
    for number, data in extra.items():
        # Data that was ignored would let two different images share a key.
        if number not in range(blocks):
            raise ValueError(f"extra names block {number!r}, but the prompt has {blocks} blocks")
        if not isinstance(data, bytes):
            raise TypeError(f"extra[{number}] must be bytes, not {type(data).__name__}")
    return extra
