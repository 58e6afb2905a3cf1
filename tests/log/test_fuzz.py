"""Damaged files against the parser. `--long` tries many more."""

import random
import resource
import struct

import pytest

import kvflash
from kvflash import _native
from kvflash.cli import fsck
from tests.crash.scenarios import as_format_1
from tests.support import KIB, MIB, block, key, log_file

SIZES = [1, 4096, 9000, 250 * KIB]
PAYLOADS = {key(n): block(key(n), SIZES[n % 4] if n < 16 else 10) for n in range(120)}
EXTREMES = [0, 1, 2, 3, 77, 255, 16384, 65535, 65536, 2**31 - 1, 2**31, 2**32 - 1]
LABEL_SETS = [
    *[b"\6tenant\1\0000", b"\1a\0\0"] * 4,
    b"\1\xff\2\0\xc3\x1b",  # Not UTF-8.
    b"\1a\xfc\7" + b"\n" * 2044,  # The longest that a page may hold.
    b"\1a\xfd\7" + bytes(2045),
    b"\1b\0\0\1a\0\0",  # Out of order.
    b"\1a\xff\xff",  # A selector.
    b"\1a\5\0cut",
    b"",
]
NAME_TAILS = [
    *[b"n", bytes(43)] * 4,
    *(struct.pack("<BQq", kind, 1, 1) + b"\1z\xff\xff" for kind in range(7)),  # Forged facts.
    b"",
    bytes(44),
]


@pytest.fixture(scope="module", params=[1, 3], ids=["format 1", "format 3"])
def image(tmp_path_factory, request):
    path = tmp_path_factory.mktemp("fuzz") / "kv"
    with kvflash.open_sync(path, 4 * MIB) as store:
        if request.param == 1:
            store.put(PAYLOADS.keys(), PAYLOADS.values())
        else:
            for n, (each, payload) in enumerate(PAYLOADS.items()):
                labels, name = {"tenant": str(n % 3), "model": "é" * (n % 5)}, b"name" * (n % 20)
                store.submit_put([each], [payload], labels=labels, names=[name]).result()
            store.keep(list(PAYLOADS)[::7], "1d")
            store.set_quota({"tenant": "0"}, 2 * MIB)
    data = log_file(path).read_bytes()
    return as_format_1(data) if request.param == 1 else data


def hostile_tags(page, rng):
    """Gives a directory page tags that are well formed, or nearly so, around its own entries."""

    def text(content):
        if texts and rng.random() < 0.6:
            return bytes([rng.randrange(len(texts) + (rng.random() < 0.02))])
        texts.append(content)
        return b"\xff" + struct.pack("<H", len(content) if rng.random() < 0.98 else 65535) + content

    count, texts, tags = rng.choice([1, 2, page[40] or 76, rng.randrange(256)]), [], b""
    for _ in range(count):
        flags = rng.choice([0, 1, 1, 5, 7, 12, 15]) if rng.random() < 0.97 else rng.randrange(256)
        tags += bytes([flags])
        tags += text(rng.choice(LABEL_SETS)) if flags & 1 else b""
        tags += text(rng.choice([*LABEL_SETS, bytes(3800)])) if flags & 2 else b""
        if flags & 4:
            tail = rng.choice(NAME_TAILS)
            tags += bytes([len(tail)]) + tail
    page[40] = count
    return (page[: 64 + 52 * count] + tags).ljust(4096, b"\0")[:4096]


def mutate_tags(image, rng):
    """Always with good checksums, and in both copies."""
    data = bytearray(image)
    starts = range(0, len(data), 4096)
    tagged = [at for at in starts if data[at + 4 : at + 8] == b"KVFD" and data[at + 40]][::2]
    for at in rng.sample(tagged, rng.choice([1, 2, 5])):
        page = data[at : at + 4096]
        if rng.random() < 0.6:
            page = hostile_tags(page, rng)
        else:
            offset = rng.randrange(64 + 52 * page[40], len(page.rstrip(b"\0")) + 1) % 4096
            page[rng.choice([40, offset, offset, offset])] = rng.choice([0, 1, 8, 44, 128, 255])
        struct.pack_into("<I", page, 0, _native.crc32c(page[4:]))
        data[at : at + 8192] = page * 2
    return data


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
    rounds = 1500 if request.config.getoption("--long") else 150 if image[4] == 1 else 75
    path.mkdir()
    peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    opened = 0
    for seed in range(rounds):
        damage = mutate_tags if image[4] > 1 and seed % 3 else mutate
        log_file(path).write_bytes(damage(image, random.Random(seed)))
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
            assert sum(row.blocks for row in store.usage()) == len(store), seed
            assert [quota.labels for quota in store.quotas()] in ([], [{"tenant": "0"}]), seed
            if seed % 7 == 0:
                store.purge({"tenant": "1"}, erase=True)
                assert all(row.labels.get("tenant") != "1" for row in store.usage()), seed
            for number in range(40 if seed % 5 == 0 else 1):  # Some go on to compact.
                store.put([key(("new", number))], [bytes(100 * KIB)])
            assert not store.stats().failed_drives, seed
        assert fsck.main([str(path), "--quick"]) == 0, seed
    assert opened > rounds / 2
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak_kib < 512 * KIB
