"""How a model's KV is cut into blocks.

A block is its *planes* end to end, with no header:

    | layer 0 keys | layer 0 values | layer 1 keys | ...      plane: [head][token][channel]

Layers and heads that are not stored are left out, and a codec packs each head of its layers.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from itertools import groupby
from operator import itemgetter

import numpy as np
import torch

from kvflash.core.finite import is_finite
from kvflash.core.keys import Namespace
from kvflash.paged.codecs import Codec, Quantizer, as_codec, as_subset

__all__ = ["Layout", "Plane"]


@dataclass(frozen=True)
class Plane:
    """The keys, or the values, of one layer."""

    heads: int
    channels: int
    dtype: torch.dtype

    @property
    def token_bytes(self) -> int:
        return self.heads * self.channels * self.dtype.itemsize


@dataclass(frozen=True)
class _Part:
    """Where a stored plane lies in a block."""

    start: int
    shape: tuple[int, ...]
    """`[head, token, channel, byte]`, or `[head, byte]` for a quantizer."""
    quantizer: Quantizer | None

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape)

    @cached_property
    def strides(self) -> tuple[int, ...]:
        return tuple(math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))


@dataclass(frozen=True)
class Layout:
    """What a block holds, and in which bytes. `planes` are each layer's keys, then its values.

    Only the `layers` and `heads` with these numbers are stored; by default, all are.
    """

    planes: tuple[Plane, ...]
    block_tokens: int
    device: torch.device
    _: KW_ONLY
    codec: Codec | str | None = None
    layers: Sequence[int] | None = None
    heads: Sequence[int] | None = None

    def __post_init__(self) -> None:
        planes, codec = tuple(self.planes), as_codec(self.codec)
        if not planes or len(planes) % 2:
            raise ValueError(f"planes must be each layer's keys and values, not {len(planes)}")
        if self.block_tokens < 1:
            raise ValueError(f"block_tokens must be at least 1, got {self.block_tokens}")
        layers = _checked_subset("layers", self.layers, len(planes) // 2)
        heads = _checked_subset("heads", self.heads, min(plane.heads for plane in planes))
        # Listing all layers or heads must give the same keys as leaving the list out.
        if len(layers or ()) == len(planes) // 2:
            layers = None
        if len(heads or ()) == max(plane.heads for plane in planes):
            heads = None
        if codec:
            codec = _canonical_codec(codec, planes, layers or range(len(planes) // 2))
        fields = {"planes": planes, "codec": codec, "layers": layers, "heads": heads}
        for name, value in (fields | {"device": torch.device(self.device)}).items():
            object.__setattr__(self, name, value)

    @cached_property
    def block_bytes(self) -> int:
        """The size of a stored block."""
        return max(part.stop for part in self._parts if part)

    def describe(self) -> str:
        """Differs between layouts whose blocks mean different things."""
        text = "layer,kv,head,token,channel:" + ",".join(
            f"{plane.heads}x{plane.channels}x{plane.dtype}" for plane in self.planes
        )
        codec = as_codec(self.codec)
        subsets = {"layers": self.layers, "heads": self.heads}
        if codec:
            subsets[f"{codec.name}/1"] = codec.layers or range(len(self.planes) // 2)
        for name, numbers in subsets.items():
            text += f";{name}:{','.join(map(str, numbers))}" if numbers else ""
        return text

    def namespace(
        self, model: str, *, adapter: str = "", shard: str = "", salt: str = ""
    ) -> Namespace:
        """The namespace of these blocks from `model`. No other layout shares a key with it."""
        codec = as_codec(self.codec)
        return Namespace(
            model,
            str(self.planes[0].dtype).removeprefix("torch."),
            self.block_tokens,
            layout=f"{self.device.type}:{self.describe()}",
            adapter=adapter,
            shard=shard,
            codec=codec.name if codec else "",
            salt=salt,
        )

    def empty(self, blocks: int) -> list[torch.Tensor]:
        """Uninitialised planes of `blocks` blocks, each `[1, head, token, channel]`."""
        tokens = blocks * self.block_tokens
        return [
            torch.empty(
                1, plane.heads, tokens, plane.channels, dtype=plane.dtype, device=self.device
            )
            for plane in self.planes
        ]

    def in_plane(self, plane: torch.Tensor, blocks: range) -> torch.Tensor:
        """Those blocks of a `[1, head, token, channel]` plane, as a view for `encode`/`decode`."""
        size, shape = self.block_tokens, plane.shape
        if blocks.start < 0 or blocks.step != 1:
            raise ValueError(f"blocks must be neighbours, such as range(4), not {blocks}")
        if len(shape) != 4 or shape[0] != 1 or shape[2] < blocks.stop * size:
            raise ValueError(
                f"a plane must be [1, head, token, channel], with {blocks.stop * size} tokens or "
                f"more, not {list(shape)}"
            )
        # One `as_strided`, since a chain of four views costs as much as copying a small plane.
        _, head, token, channel = plane.stride()
        return plane.as_strided(
            (len(blocks), shape[1], size, shape[3]),
            (size * token, head, token, channel),
            plane.storage_offset() + blocks.start * size * token,
        )

    def encode(self, planes: Iterable[torch.Tensor], rows: torch.Tensor) -> None:
        """Writes a run of blocks to `rows`, a uint8 tensor on the planes' device.

        `planes` has a `[block, head, token, channel]` tensor, with any strides, for every plane of
        the layout, stored or not; they are taken one at a time. A block is the first
        `block_bytes` of its row.
        """
        for plane, part, quantizer in self._stored_planes(planes, rows):
            stored = plane if self.heads is None else plane[:, list(self.heads)]
            if quantizer:
                quantizer.encode(stored, part)
                continue
            source = as_bytes(stored)
            if rows.is_cpu and source.is_cpu:
                # A torch copy off the model's thread would start a second OpenMP team, and more
                # OpenMP threads than cores slow every later step of decoding.
                np.copyto(part.numpy(), source.numpy())
            else:
                part.copy_(source)

    def decode(self, rows: torch.Tensor, planes: Iterable[torch.Tensor]) -> None:
        """The reverse of `encode`. Layers and heads that are not stored are left as they are."""
        for plane, part, quantizer in self._stored_planes(planes, rows):
            stored = plane if self.heads is None else plane[:, list(self.heads)]
            if quantizer:
                largest = min(torch.finfo(plane.dtype).max, torch.finfo(torch.float32).max)
                stored.copy_(quantizer.decode(part).clamp_(-largest, largest))
            else:
                as_bytes(stored).copy_(part)
            if self.heads is not None:
                plane[:, list(self.heads)] = stored

    def is_finite(self, block: memoryview) -> bool:
        """Whether a stored block, in host memory, is free of NaN and infinity."""
        return all(
            kind.is_finite(block[span])
            if isinstance(kind, Quantizer)
            else is_finite(block[span], kind)
            for span, kind in self._spans
        )

    @cached_property
    def _spans(self) -> list[tuple[slice, Quantizer | str]]:
        """A block's bytes by quantizer or dtype. Most blocks have one dtype, and take one scan."""
        pairs = zip(self._parts, self.planes, strict=True)
        kinds = [(part, part.quantizer or str(plane.dtype)) for part, plane in pairs if part]
        runs = [(kind, [part for part, _ in run]) for kind, run in groupby(kinds, itemgetter(1))]
        return [(slice(parts[0].start, parts[-1].stop), kind) for kind, parts in runs]

    def _stored_planes(
        self, planes: Iterable[torch.Tensor], rows: torch.Tensor
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor, Quantizer | None]]:
        """Each stored plane, with its part of `rows`."""
        if rows.dtype != torch.uint8 or rows.ndim != 2 or rows.shape[1] < self.block_bytes:
            raise ValueError(
                f"rows must be a uint8 tensor with {self.block_bytes} bytes for each block, not "
                f"{rows.dtype} {list(rows.shape)}"
            )
        if rows.stride(1) != 1:
            raise ValueError("the bytes of a row must be contiguous")
        given, count, row, at = iter(planes), len(rows), rows.stride(0), rows.storage_offset()
        for number, (kind, part) in enumerate(zip(self.planes, self._parts, strict=True)):
            if (plane := next(given, None)) is None:
                raise ValueError(f"the layout has {len(self.planes)} planes, not {number}")
            shape = (count, kind.heads, self.block_tokens, kind.channels)
            if plane.shape != shape or plane.dtype != kind.dtype:
                raise ValueError(
                    f"plane {number} must be {kind.dtype} {list(shape)}, not "
                    f"{plane.dtype} {list(plane.shape)}"
                )
            if part and count:
                view = rows.as_strided((count, *part.shape), (row, *part.strides), at + part.start)
                yield plane, view, part.quantizer
        if next(given, None) is not None:
            raise ValueError(f"the layout has only {len(self.planes)} planes")

    @cached_property
    def _parts(self) -> list[_Part | None]:
        parts: list[_Part | None] = []
        codec, start = as_codec(self.codec), 0
        for number, plane in enumerate(self.planes):
            if self.layers is not None and number // 2 not in self.layers:
                parts.append(None)
                continue
            heads = plane.heads if self.heads is None else len(self.heads)
            if codec and (codec.layers is None or number // 2 in codec.layers):
                is_keys = number % 2 == 0
                quantizer = Quantizer(codec.name, self.block_tokens, plane.channels, is_keys)
                part = _Part(start, (heads, quantizer.head_bytes), quantizer)
            else:
                shape = (heads, self.block_tokens, plane.channels, plane.dtype.itemsize)
                part = _Part(start, shape, None)
            parts.append(part)
            start = part.stop
        return parts


def _checked_subset(what: str, numbers: Iterable[int] | None, count: int) -> tuple[int, ...] | None:
    subset = as_subset(what, numbers)
    if subset and subset[-1] >= count:
        raise ValueError(f"{what} name {subset[-1]}, but the model's go from 0 to {count - 1}")
    return subset


def _canonical_codec(codec: Codec, planes: Sequence[Plane], stored: Sequence[int]) -> Codec:
    """The codec, with no list of layers if it packs all that are stored."""
    named = _checked_subset("the codec's layers", codec.layers, len(planes) // 2) or stored
    if absent := set(named) - set(stored):
        raise ValueError(f"the codec's layers name {min(absent)}, which is not stored")
    for layer in named:
        for plane in planes[2 * layer : 2 * layer + 2]:
            if not plane.dtype.is_floating_point or plane.dtype.itemsize < 2:
                raise ValueError(f"a codec needs floats of 16 bits or more, not {plane.dtype}")
    return Codec(codec.name) if len(named) == len(stored) else codec


def as_bytes(values: torch.Tensor) -> torch.Tensor:
    """A view of the same memory, with a last axis for the bytes of each value."""
    # Viewing as bytes needs a last axis of stride 1, which the added axis is.
    return values.unsqueeze(-1).view(torch.uint8)
