"""Lossy formats for stored KV. Like the keys, they are part of what is on flash.

Values are scaled in *groups*: a channel of a block's keys, since keys have outlier channels, and a
token of its values. One head of one block is, in little-endian bfloat16 and bytes:

    fp8          | radius of each group |                      | E4M3 of 448 x / radius |
    int8, int4   | radius of each group | centre of each group | level of each x        |

The levels lie evenly from centre - radius to centre + radius. Values go token by token; int4 has
the first half of them in the low nibbles and the rest in the high ones.
"""

import operator
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch

from kvflash.core.finite import is_finite

__all__ = ["Codec"]

_BITS = {"fp8": 8, "int8": 8, "int4": 4}
_FP8 = torch.float8_e4m3fn
_FP8_MAX = torch.finfo(_FP8).max
_SCALE = torch.bfloat16  # It has the range of float32, in half the bytes.
_SCALE_MAX = torch.finfo(_SCALE).max


@dataclass(frozen=True, init=False)
class Codec:
    """`"fp8"`, `"int8"` or `"int4"`, for the layers with these numbers or for all."""

    name: str
    layers: tuple[int, ...] | None

    def __init__(self, name: str, layers: Iterable[int] | None = None) -> None:
        if not isinstance(name, str):
            raise TypeError(f"a codec is a name such as 'int8' or a Codec, not {name!r}")
        if name not in _BITS:
            raise ValueError(f"there is no codec {name!r}; choose from {', '.join(_BITS)}")
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "layers", as_subset("a codec's layers", layers))


def as_codec(codec: Codec | str | None) -> Codec | None:
    return codec if codec is None or isinstance(codec, Codec) else Codec(codec)


def as_subset(what: str, numbers: Iterable[int] | None) -> tuple[int, ...] | None:
    """The numbers in order, each once."""
    if numbers is None:
        return None
    try:
        subset = tuple(sorted(set(map(operator.index, numbers))))
    except TypeError:
        raise TypeError(f"{what} must be numbers such as range(4), not {numbers!r}") from None
    if not subset or subset[0] < 0:
        raise ValueError(f"{what} must be one or more numbers from 0 up, not {numbers!r}")
    return subset


class Quantizer:
    """Packs the keys, or the values, of one layer: `[block, head, token, channel]` in floats to
    and from `[block, head, byte]`.

    A group that holds an infinity or a NaN comes back as NaN, so that a hit does not hide it.
    """

    def __init__(self, name: str, tokens: int, channels: int, by_channel: bool) -> None:
        self._name = name
        self._shape = tokens, channels
        self._axis = -2 if by_channel else -1
        self._scales = (1 if name == "fp8" else 2) * (channels if by_channel else tokens)
        self._middle = (2 ** _BITS[name] - 1) / 2
        self._scale_bytes = self._scales * _SCALE.itemsize
        self.head_bytes: int = self._scale_bytes + -(-tokens * channels * _BITS[name] // 8)

    def encode(self, plane: torch.Tensor, part: torch.Tensor) -> None:
        values = plane.detach().to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        low, high = values.amin(self._axis, keepdim=True), values.amax(self._axis, keepdim=True)
        finite = low.isfinite() & high.isfinite()
        # Halved first: the sum of two large values overflows.
        centre = _as_scale(torch.zeros_like(low) if self._name == "fp8" else low / 2 + high / 2)
        radius = _as_scale(torch.maximum(high - centre, centre - low))
        # A group of equal values divides 0 by 0, and a rounded radius may fall a little short.
        values.sub_(centre.float()).div_(radius.float()).nan_to_num_(0).clamp_(-1, 1)
        scales = torch.cat([radius.where(finite, torch.nan).flatten(2), centre.flatten(2)], 2)
        part[..., : self._scale_bytes] = scales.view(torch.uint8)[..., : self._scale_bytes]
        part[..., self._scale_bytes :] = self._pack(values.flatten(2))

    def decode(self, part: torch.Tensor) -> torch.Tensor:
        """In float32. Rounding may carry a value past the largest of its own type."""
        # A copy, since the bytes may lie at an odd address.
        scales = part.new_empty(*part.shape[:2], self._scales, dtype=_SCALE)
        scales.view(torch.uint8).copy_(part[..., : self._scale_bytes])
        scales = scales.float().unsqueeze(self._axis)
        codes = part[..., self._scale_bytes :]
        if self._name == "fp8":
            # Shifted into a float16, E4M3 bits give 1/256 of their value. On a CPU this is faster
            # than torch's own conversion from fp8.
            halves = codes.view(torch.int8).short().bitwise_left_shift_(7).bitwise_and_(~0x4000)
            units = torch.unflatten(halves.view(torch.float16).float(), 2, self._shape)
            return units.mul_(scales / (_FP8_MAX / 256))
        if self._name == "int4":
            codes = torch.cat([codes & 15, codes >> 4], 2)[..., : self._shape[0] * self._shape[1]]
        radius, centre = scales.chunk(2, -1 if self._axis == -2 else -2)
        levels = torch.unflatten(codes.float(), 2, self._shape)
        return levels.sub_(self._middle).mul_(radius / self._middle).add_(centre)

    def is_finite(self, part: memoryview) -> bool:
        """Whether these heads would decode to finite values, which their scales alone decide."""
        heads = np.frombuffer(part, np.uint8).reshape(-1, self.head_bytes)
        return is_finite(heads[:, : self._scale_bytes].tobytes(), str(_SCALE))

    def _pack(self, units: torch.Tensor) -> torch.Tensor:
        """The bytes of values from -1 to 1."""
        if self._name == "fp8":
            return units.mul_(_FP8_MAX).to(_FP8).view(torch.uint8)
        levels = units.add_(1).mul_(self._middle).round_().to(torch.uint8)
        if self._name == "int8":
            return levels
        low, high = torch.nn.functional.pad(levels, (0, levels.shape[2] % 2)).chunk(2, 2)
        return low | high << 4


def _as_scale(values: torch.Tensor) -> torch.Tensor:
    return values.clamp(-_SCALE_MAX, _SCALE_MAX).to(_SCALE)
