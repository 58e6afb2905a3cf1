"""Writes the stores that a release leaves for later builds to open.

Run it once for a new format version, as `python -m tests.compat.make_stores`, and commit the
archive. The archives of earlier versions are never written again.
"""

import hashlib
import json
import shutil
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

import kvflash
from kvflash.log.layout import FORMAT_VERSION, Geometry
from tests.support import KIB, MIB, key, unplugged

QUOTA = {"tenant": "acme", "model": None}, 8 * MIB
KEPT_NUMBER = 1003
COMPRESSED_SIZES = [100_001, 128 * KIB, 128 * KIB, 128 * KIB, 300 * KIB, 2 * MIB + 5]
KEPT_S = 80 * 365 * 86400


def labels_of(number):
    return [{}, {"tenant": "acme"}, {"tenant": "zén\n", "model": "m" * 300}][number % 3]


def name_of(number):
    """None, a short one, or one with a shared start."""
    return [b"", b"%d" % number, b"engine/" * 9 + key(number), b"\0"][number % 4]


def payload(number, size):
    """Every page differs, and all compress well."""
    return b"".join(key((number, page))[:8] * 512 for page in range(-(-size // 4096)))[:size]


def coded_payload(number):
    """In bfloat16, float16, float32 and FP8; with raw frames; and of several runs."""
    size = COMPRESSED_SIZES[number]
    noise = np.frombuffer(hashlib.shake_128(key(number)).digest(4096), np.int8)
    values = noise / 37 + 0.001
    as_float32 = values.astype("<f4")
    pattern = [
        as_float32.view("<u2")[1::2],
        values.astype("<f2"),
        as_float32,
        values.astype("<f2").view("u1")[1::2],
        np.append(np.tile(as_float32.view("<u2")[1::2], 24), np.tile(noise.view("<u2"), 32)),
        as_float32.view("<u2")[1::2],
    ][number].tobytes()
    return (pattern * (size // len(pattern) + 1))[:size]


def fill(store):
    """Leaves deleted, evicted and moved blocks, and some that span segments."""
    sizes = {}

    def put(number, size):
        sizes[number] = size
        tags = {"labels": labels_of(number), "names": [name_of(number)]}
        statuses = store.submit_put([key(number)], [payload(number, size)], **tags).result()
        assert statuses == [kvflash.PutStatus.STORED]
        store.flush()

    store.set_quota(*QUOTA)
    for number in range(400):
        put(number, 9000 + number)
        store.touch([key(hot) for hot in range(0, min(number, 100), 5)])
    for number, size in enumerate([1, 4095, 4096, 4097, 200 * KIB + 1], start=1000):
        put(number, size)
    store.keep([key(KEPT_NUMBER)], KEPT_S)
    deleted = [398, 50]
    assert all(store.sizes(map(key, deleted)))
    store.delete(map(key, deleted))
    store.flush()
    assert store.stats().moved_bytes and store.stats().evicted_blocks
    present = {number: size for number, size in sizes.items() if key(number) in store}
    assert all(number in present for number in range(1000, 1005))
    return {"present": present, "absent": [number for number in sizes if number not in present]}


def leave_purge_pending(paths):
    """The second drive has yet to erase acme's blocks below 60. The first has newer ones."""

    def put(store, numbers):
        for number in numbers:
            store.put([key(number)], [payload(number, 20 * KIB)], labels=labels_of(number))
            store.flush()

    with kvflash.open_sync(paths, "4MiB") as store:
        put(store, range(60))
    with unplugged(paths[1]), kvflash.open_sync(paths[0]) as store:
        result = store.purge({"tenant": "acme"}, erase=True)
        assert result.unreached and result.blocks < 20
        put(store, range(60, 63))


def leave_deletions_pending(paths):
    """The second drive has yet to delete its share of the even blocks."""
    with kvflash.open_sync(paths, "4MiB") as store:
        for number in range(60):
            store.put([key(number)], [payload(number, 20 * KIB)])
            store.flush()
    with unplugged(paths[1]), kvflash.open_sync(paths[0]) as store:
        assert len(store) < 40
        store.delete(map(key, range(0, 60, 2)))


def make_aligned(path):
    """Laid out as a drive of 1 GiB or more is, but with few segments."""
    plan, like = Geometry.plan, Geometry(256, 0, aligned=True)
    with (
        mock.patch.object(Geometry, "plan", lambda capacity: plan(capacity, like)),
        kvflash.open_sync(path, "10MiB", compress=False) as store,
    ):
        store.put(map(key, range(5)), [payload(number, 600 * KIB) for number in range(5)])


def main():
    target = Path(__file__).parent / f"stores-v{FORMAT_VERSION}.tar.xz"
    with tempfile.TemporaryDirectory(prefix="kvflash-compat-") as scratch:
        root, stores = Path(scratch), {}
        with kvflash.open_sync(root / "closed", "2MiB") as store:
            contents = fill(store)
            shutil.copytree(root / "closed", root / "killed")
        stores = {name: {"paths": [name], **contents} for name in ("closed", "killed")}
        with kvflash.open_sync([root / "left", root / "right"], "4MiB") as store:
            stores["two drives"] = {"paths": ["left", "right"], **fill(store)}
        leave_purge_pending([root / "purged", root / "away"])
        leave_deletions_pending([root / "deleted", root / "behind"])
        with kvflash.open_sync(root / "compressed", "20MiB", compress=True) as store:
            for number in range(len(COMPRESSED_SIZES)):
                before = store.stats().stored_bytes
                store.put([key(number)], [coded_payload(number)], labels=labels_of(number))
                store.flush()
                assert store.stats().stored_bytes - before < COMPRESSED_SIZES[number], number
        make_aligned(root / "aligned")
        (root / "contents.json").write_text(json.dumps(stores))
        with tarfile.open(target, "x:xz") as archive:
            for path in sorted(root.iterdir()):
                archive.add(path, path.name)


if __name__ == "__main__":
    main()
