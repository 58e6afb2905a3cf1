"""Finds NaN and infinity in raw KV, at the speed of memory."""

from collections.abc import Sequence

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
_MIN_VECTOR_VALUES = 64
_RUN_VALUES = 16  # In other data, this many NaN patterns in a row have odds below 2^-80.


def is_finite(buffer: Block, dtype: str) -> bool:
    """Whether contiguous memory, or each piece in a list or tuple, is free of NaN and infinity.

    `dtype` is torch's name, with or without "torch.". Any dtype that is not listed above, such as
    an integer type, counts as finite.
    """
    if isinstance(buffer, list | tuple):
        return all(is_finite(piece, dtype) for piece in buffer)
    bits = _NOT_FINITE.get(dtype.removeprefix("torch."))
    return bits is None or not _native.has_bit_pattern(buffer, *bits, to_buffer)


def count_without_nan_vector(blocks: Sequence[Block | None], dtype: str) -> int:
    """How many leading blocks have no whole key or value vector that is NaN or infinite, as one is
    once a NaN has reached it.

    Unlike `is_finite`, it suits an engine's pages, which may also hold padding, scales or states of
    another type. It reads one value in each vector's length, and gives up the GIL once for all.
    """
    if (bits := _NOT_FINITE.get(dtype.removeprefix("torch."))) is None:
        return len(blocks)
    # The pieces of a block need not end where values do.
    whole = (b"".join(each) if isinstance(each, list | tuple) else each for each in blocks)
    buffers = [b"" if each is None else each for each in whole]
    return _native.count_without_run(buffers, *bits, _MIN_VECTOR_VALUES, _RUN_VALUES)
