"""The lossless codec on one core, beside memcpy, and beside Blosc2 and ZipNN where installed.

It codes real KV from memory to memory, in more bytes than the CPU's cache holds. kvflash's times
include the checksum, and the others' do not.
"""

import argparse
import importlib.util
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from real_kv import DTYPES, MODELS, real_kv

import kvflash
from kvflash import _native

BYTES, PEER_BYTES = 256 << 20, 32 << 20


@dataclass
class Contender:
    name: str
    size: int
    stored_size: int
    encode: Callable[[], object]
    decode: Callable[[], object]


def ours(data: memoryview, kernels: list[str]) -> Iterator[Contender]:
    frames, back = kvflash.allocate(BYTES + BYTES // 1024), kvflash.allocate(BYTES)
    copy = partial(np.copyto, np.asarray(back), np.asarray(data))
    yield Contender("memcpy", BYTES, BYTES, copy, copy)
    for number, name in enumerate(kernels):
        encode = partial(_native.encode_frames, data, frames, number)
        length, checksum = encode()
        decode = partial(_native.decode_frames, frames[:length], back, number)
        assert decode() == checksum and np.array_equal(back, data)
        yield Contender(f"kvflash {name}", BYTES, length, encode, decode)


def blosc(data: memoryview) -> Iterator[Contender]:
    import blosc2

    back = kvflash.allocate(len(data))
    for codec in (blosc2.Codec.LZ4, blosc2.Codec.ZSTD):
        for shuffle in (blosc2.Filter.SHUFFLE, blosc2.Filter.BITSHUFFLE):
            settings = {"codec": codec, "clevel": 1, "filters": [shuffle], "filters_meta": [0]}
            encode = partial(blosc2.compress2, data, typesize=2, nthreads=1, **settings)
            coded = encode()
            decode = partial(blosc2.decompress2, coded, back, nthreads=1)
            name = f"Blosc2 {codec.name} {shuffle.name}"
            yield Contender(name, len(data), len(coded), encode, decode)


def zipnn(data: memoryview) -> Iterator[Contender]:
    from zipnn import ZipNN

    coder = ZipNN(input_format="byte", bytearray_dtype="bfloat16", threads=1)
    # It reorders the bits of its input in place, so the timed calls get a copy of their own.
    copies = iter([bytearray(data) for _ in range(8)])
    coded = coder.compress(next(copies))
    encode = lambda: coder.compress(next(copies))  # noqa: E731
    yield Contender("ZipNN", len(data), len(coded), encode, partial(coder.decompress, coded))


def report(contenders: list[Contender]) -> None:
    times: dict[tuple[str, str], list[float]] = {}
    for _ in range(5):
        for each in contenders:
            for direction in ("encode", "decode"):
                started = time.perf_counter()
                getattr(each, direction)()
                times.setdefault((each.name, direction), []).append(time.perf_counter() - started)
    for each in contenders:
        encode, decode = (
            each.size / statistics.median(times[each.name, direction]) / 1e9
            for direction in ("encode", "decode")
        )
        ratio = each.size / each.stored_size
        print(
            f"  {each.name:24} ratio {ratio:.3f}, encodes {encode:.2f}, decodes {decode:.2f} GB/s"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", default=MODELS)
    parser.add_argument("--dtype", nargs="+", default=DTYPES, choices=DTYPES)
    args = parser.parse_args()
    data = kvflash.allocate(BYTES)
    for model in args.model:
        for dtype in args.dtype:
            np.asarray(data)[:] = np.resize(np.frombuffer(real_kv(model, dtype), np.uint8), BYTES)
            compared = dtype == "bfloat16"
            contenders = list(ours(data, _native.codec_kernels()[: None if compared else 1]))
            for package, peer in (("blosc2", blosc), ("zipnn", zipnn)):
                if compared and importlib.util.find_spec(package):
                    contenders += peer(data[:PEER_BYTES])
            print(model, dtype)
            report(contenders)


if __name__ == "__main__":
    main()
