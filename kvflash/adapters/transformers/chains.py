"""The keys of all that is stored for one sequence of tokens."""

import hashlib
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kvflash.adapters.transformers.prompt import Image
from kvflash.adapters.transformers.schema import Schema
from kvflash.core.keys import Namespace
from kvflash.core.units import MIB

PART_BYTES = 4 * MIB
MARKER = b"\0"
"""The block under a key that only has to be present."""


@dataclass(frozen=True)
class Chains:
    schema: Schema
    namespaces: list[Namespace]
    """As `Schema.namespaces` gives them."""
    part_bytes: int
    """A checkpoint is stored in blocks of this size."""
    token_ids: np.ndarray
    images: tuple[Image, ...]

    @cached_property
    def groups(self) -> list[list[bytes]]:
        """The chain of each group's blocks."""
        return [self._keys(namespace, len(self.token_ids)) for namespace in self.namespaces[:-1]]

    @property
    def markers(self) -> list[bytes]:
        """Keys of empty blocks, for a model that has no attention and so no KV blocks.

        Only they show where a new prompt forks from a stored one.
        """
        return [] if self.schema.groups else self._boundaries

    @property
    def main_chain(self) -> list[bytes]:
        """The chain by which rows are compared to find their common prefixes."""
        return self.groups[0] if self.groups else self.markers

    def checkpoint(self, tokens: int) -> list[bytes]:
        """The keys of the parts of the checkpoint after this many tokens."""
        parts = -(-self.schema.checkpoint_bytes(tokens) // self.part_bytes)
        return [self.checkpoint_part(tokens, number) for number in range(parts)]

    def checkpoint_part(self, tokens: int, number: int) -> bytes:
        return self._derive(tokens, f"part {number} of {self.part_bytes} bytes")

    def shared_marker(self, tokens: int) -> bytes:
        """The key that marks a checkpoint as used by several sequences, which none may delete."""
        return self._derive(tokens, "shared")

    @cached_property
    def _boundaries(self) -> list[bytes]:
        return self._keys(self.namespaces[-1], len(self.token_ids))

    def _derive(self, tokens: int, role: str) -> bytes:
        blocks, rest = divmod(tokens, self.schema.block_tokens)
        digest = hashlib.sha256(f"{role}, {rest} tokens on:".encode())
        digest.update(self._boundaries[blocks - 1] if blocks else self._root)
        digest.update(self.token_ids[tokens - rest : tokens].astype("<i8").tobytes())
        digest.update(self._extra(tokens).get(blocks, b"") if rest else b"")
        return digest.digest()

    @cached_property
    def _root(self) -> bytes:
        return self.namespaces[-1].keys([-1] * self.schema.block_tokens)[0]

    def _keys(self, namespace: Namespace, tokens: int) -> list[bytes]:
        return namespace.keys(self.token_ids[:tokens], self._extra(tokens))

    def _extra(self, tokens: int) -> dict[int, bytes]:
        extra = defaultdict[int, bytes](bytes)
        for image in self.images:
            if image.start < tokens:
                text = b"image:%d:%d:%b\n" % (image.start, image.stop, image.digest)
                extra[image.start // self.schema.block_tokens] += text
        return extra
