"""Damaged files against the parser. `--long` tries many more."""

import random
import resource
import struct

import pytest

import kvflash
from kvflash import _native
from kvflash.cli import fsck
from tests.support import KIB, MIB, block, key, log_file

SIZES = [1, 4096, 9000, 250 * KIB]
PAYLOADS = {key(n): block(key(n), SIZES[n % 4] if n < 16 else 10) for n in range(120)}
EXTREMES = [0, 1, 2, 3, 77, 255, 16384, 65535, 65536, 2**31 - 1, 2**31, 2**32 - 1]


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    path = tmp_path_factory.mktemp("fuzz") / "kv"
    with kvflash.open_sync(path, 4 * MIB) as store:
        store.put(PAYLOADS.keys(), PAYLOADS.values())
    return log_file(path).read_bytes()


def mutate(image, rng):
    """Mostly with checksums made good again, or the damage would never get past them."""
    data = bytearray(image)
    starts = range(0, len(data), 4096)
    in_use = [at for at in starts if data[at + 4 : at + 8] == b"KVFD" and data[at + 32]]
    for _ in range(rng.choice([1, 1, 3, 10])):
        if rng.random() < 0.25:
            copies, field = [0, len(data) - 4096], rng.randrange(4, 136, 4)
        else:
            at = in_use[rng.randrange(len(in_use)) // 2 * 2]
            entry = 64 + 52 * rng.randrange(12) + rng.choice([32, 36, 40, 44, 48])
            copies, field = [at, at + 4096], rng.choice([entry, rng.randrange(16, 40, 4)])
        value = rng.choice([rng.choice(EXTREMES), rng.randrange(64), rng.getrandbits(32)])
        for at in copies[: rng.choice([1, 2, 2])]:
            struct.pack_into("<I", data, at + field, value)
            if rng.random() < 0.9:
                struct.pack_into("<I", data, at, _native.crc32c(data[at + 4 : at + 4096]))
    if rng.random() < 0.1:
        at, size = rng.randrange(len(data)), rng.randrange(200 * KIB)
        data[at : at + size] = rng.choice([rng.randbytes(size), bytes(size), b""])
    return data[: rng.randrange(len(data))] if rng.random() < 0.05 else data


def test_damaged_file_never_crashes_hangs_or_gives_a_wrong_byte(image, path, capsys, request):
    rounds = 1500 if request.config.getoption("--long") else 150
    path.mkdir()
    peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    opened = 0
    for seed in range(rounds):
        log_file(path).write_bytes(mutate(image, random.Random(seed)))
        status = fsck.main([str(path), *["--repair"] * (seed % 2)])
        assert status in (0, 1, 4, 8), seed
        assert "TRACEBACK" not in capsys.readouterr().err, seed
        try:
            store = kvflash.open_sync(path)
        except kvflash.Error:
            continue
        opened += 1
        with store:
            for view, payload in zip(store.get(PAYLOADS), PAYLOADS.values(), strict=True):
                assert view in (None, payload), seed
            for number in range(40 if seed % 5 == 0 else 1):  # Some go on to compact.
                store.put([key(("new", number))], [bytes(100 * KIB)])
        assert fsck.main([str(path), "--quick"]) == 0, seed
    assert opened > rounds / 2
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak_kib < 512 * KIB
