"""Finds NaN and infinity in raw KV, at the speed of memory."""

from kvflash import _native
from kvflash.core.buffers import Block, to_buffer

# For each dtype: the bytes of a value, a mask, and what the mask leaves of NaN and infinity.
_NOT_FINITE = {
    "float64": (8, 0x7FF << 52, 0x7FF << 52),
    "float32": (4, 0x7F800000, 0x7F800000),
    "bfloat16": (2, 0x7F80, 0x7F80),
    "float16": (2, 0x7C00, 0x7C00),
    "float8_e5m2": (1, 0x7C, 0x7C),
    "float8_e4m3fn": (1, 0x7F, 0x7F),
    "float8_e4m3fnuz": (1, 0xFF, 0x80),
    "float8_e5m2fnuz": (1, 0xFF, 0x80),
}


def is_finite(buffer: Block, dtype: str) -> bool:
    """Whether contiguous memory, or each piece in a list or tuple, is free of NaN and infinity.

    `dtype` is torch's name, with or without "torch.". Any dtype that is not listed above, such as
    an integer type, counts as finite.
    """
    if isinstance(buffer, list | tuple):
        return all(is_finite(piece, dtype) for piece in buffer)
    bits = _NOT_FINITE.get(dtype.removeprefix("torch."))
    return bits is None or not _native.has_bit_pattern(buffer, *bits, to_buffer)
