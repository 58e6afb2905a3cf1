import struct

import google_crc32c
import numpy as np
import pytest

from kvflash.log import layout
from kvflash.log.layout import Geometry, Member, Superblock
from tests.support import MIB, block, key, log_file


@pytest.mark.parametrize("capacity", [MIB, 10**7, 100 * MIB, 10 << 30, 8 * 10**12])
def test_geometry_uses_nearly_all_of_the_capacity_and_no_more(capacity):
    geometry = Geometry.plan(capacity)
    assert capacity - geometry.segment_bytes - capacity // 30 < geometry.file_bytes < capacity
    assert geometry.segment_count >= (256 if capacity >= 100 * MIB else 16)


def test_superblock_round_trips_and_any_flipped_byte_is_noticed():
    superblock = Superblock(
        b"s" * 16, 7, MIB, Geometry.plan(MIB), (Member(9, MIB, True),), False, 3
    )
    page = superblock.pack()
    assert Superblock.unpack(page) == superblock
    for at in range(len(page)):
        assert Superblock.unpack(page[:at] + bytes([page[at] ^ 1]) + page[at + 1 :]) is None


def test_file_can_be_read_with_only_the_documented_layout(path, open_sync):
    payload = block(key(0), 5000)
    with open_sync("8MiB") as store:
        store.put([key(0)], [payload])
    data = log_file(path).read_bytes()
    assert data[:4096] == data[-4096:]
    assert struct.unpack_from("<II8s", data) == (google_crc32c.value(data[4:4096]), 2, b"KVFLASH\0")
    (segment_pages,) = struct.unpack_from("<I", data, 64)
    page = data[(segment_pages - 1) * 4096 :][:4096]
    assert page == data[segment_pages * 4096 :][:4096]
    assert struct.unpack_from("<I4s", page) == (google_crc32c.value(page[4:]), b"KVFD")
    found, _, start, size, crc = struct.unpack_from("<32sQIII", page, 64)
    assert (found, size, crc) == (key(0), 5000, google_crc32c.value(key(0) + payload))
    assert data[(1 + start) * 4096 :][:8192] == payload.ljust(8192, b"\0")
    assert np.frombuffer(page, layout.DIRECTORY_PAGE)["head"]["pages"] == 1
