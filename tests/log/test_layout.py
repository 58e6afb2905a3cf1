import struct
from pathlib import Path

import google_crc32c
import numpy as np
import pytest

from kvflash.cli import fsck
from kvflash.log import layout
from kvflash.log.layout import Geometry, Member, Superblock
from tests.support import MIB, block, disk_bytes, key, keys, log_file


@pytest.mark.parametrize("capacity", [MIB, 10**7, 100 * MIB, 10 << 30, 8 * 10**12])
def test_geometry_uses_nearly_all_of_the_capacity_and_no_more(capacity):
    geometry = Geometry.plan(capacity)
    assert capacity - geometry.segment_bytes - capacity // 30 < geometry.file_bytes < capacity
    assert geometry.segment_count >= (256 if capacity >= 100 * MIB else 16)


@pytest.mark.parametrize("capacity", [1 << 30, 1_300_000_000, 10 << 30, 8 * 10**12])
def test_segments_of_a_large_drive_are_aligned_for_half_a_percent_at_most(capacity):
    geometry = Geometry.plan(capacity)
    assert geometry.first_byte == MIB and geometry.segment_bytes % MIB == 0
    assert geometry.segment_count * geometry.segment_bytes > 0.995 * capacity


def test_small_drive_spends_nothing_on_alignment():
    assert Geometry.plan(100 * MIB).first_byte == 4096


def test_aligned_drive_has_the_documented_layout(path, open_sync):
    with open_sync("1GiB") as store:
        store.put([key(0)], [payload := block(key(0), 5000)])
    with log_file(path).open("rb") as file:
        data = file.read(8 * MIB)
    assert struct.unpack_from("<I8xQ", data, 4) == (3, 0b1101)
    (segment_pages,) = struct.unpack_from("<I", data, 64)
    assert data[MIB:][:5000] == payload
    assert data[MIB + (segment_pages - 2) * 4096 + 64 :][:32] == key(0)


def test_drive_keeps_its_blocks_as_resizing_keeps_or_changes_its_alignment(
    path, open_sync, monkeypatch
):
    monkeypatch.setattr(layout, "_MIN_ALIGNED_BYTES", 260 * MIB)
    blocks = [block(key(n), 700_000) for n in range(8)]
    with open_sync("16MiB") as store:
        store.put(keys(8), blocks)
    for mib, aligned in [(270, True), (200, True), (16, False), (200, False), (270, False)]:
        with open_sync(mib * MIB, resize=True) as store:
            assert store.get(keys(8)) == blocks
        with log_file(path).open("rb") as file:
            assert Superblock.unpack(file.read(4096)).geometry.aligned == aligned
        assert disk_bytes(path) <= mib * MIB and fsck.main([str(path)]) == 0


def test_superblock_round_trips_and_any_flipped_byte_is_noticed():
    superblock = Superblock(
        b"s" * 16,
        7,
        MIB,
        Geometry.plan(MIB),
        (Member(9, MIB, True, 5, Path("/mnt/\udcff")),),
        False,
        3,
    )
    page = superblock.pack()
    assert Superblock.unpack(page) == superblock
    for at in range(len(page)):
        assert Superblock.unpack(page[:at] + bytes([page[at] ^ 1]) + page[at + 1 :]) is None


@pytest.mark.parametrize(("name_bytes", "fits"), [(8, True), (200, False)])
def test_paths_of_64_drives_are_recorded_if_they_fit(name_bytes, fits):
    names = [(key(n) * 8)[:name_bytes].hex() for n in range(64)]
    table = tuple(Member(n, MIB, False, n, Path("/mnt", names[n], "kv")) for n in range(64))
    page = Superblock(b"s" * 16, 7, MIB, Geometry.plan(MIB), table).pack()
    found = Superblock.unpack(page).members
    assert len(page) == 4096 and [member.revision for member in found] == list(range(64))
    assert (found == table) == fits


def test_drive_that_has_grown_leaves_room_for_the_extents_of_its_many_segments():
    geometry = Geometry.plan(128 * MIB, Geometry.plan(24 * MIB))
    assert 128 * MIB - geometry.file_bytes > 16384 + 128 * geometry.segment_count


def test_file_can_be_read_with_only_the_documented_layout(path, open_sync):
    payload = block(key(0), 5000)
    with open_sync("8MiB") as store:
        store.put([key(0)], [payload])
    data = log_file(path).read_bytes()
    assert data[:4096] == data[-4096:]
    assert struct.unpack_from("<II8s", data) == (google_crc32c.value(data[4:4096]), 3, b"KVFLASH\0")
    (segment_pages,) = struct.unpack_from("<I", data, 64)
    page = data[(segment_pages - 1) * 4096 :][:4096]
    assert page == data[segment_pages * 4096 :][:4096]
    assert struct.unpack_from("<I4s", page) == (google_crc32c.value(page[4:]), b"KVFD")
    found, _, start, size, crc = struct.unpack_from("<32sQIII", page, 64)
    assert (found, size, crc) == (key(0), 5000, google_crc32c.value(key(0) + payload))
    assert data[(1 + start) * 4096 :][:8192] == payload.ljust(8192, b"\0")
    assert np.frombuffer(page, layout.DIRECTORY_PAGE)["head"]["pages"] == 1
