"""A seeded load that keeps a ledger of what the store has promised, and the checks against it."""

import contextlib
import functools
import io
import json
import os
import random
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

import kvflash
from kvflash.cli import fsck
from tests.crash.disk import NOISE, PAGE
from tests.support import KIB, key, keys, log_file

MIXED_SIZES = (8, 700, 4096, 4097, 12 * KIB, 20_000, 30_000, 50_000)
_HOT_BLOCKS = 8
_HIGH_BYTES = b"\x3e\x3f\xbe\xbf" * 64
_FILL_BYTES = 16 * KIB


@functools.lru_cache(4096)
def payload(number, serial, size):
    """Says which put made it, so that a deleted block differs from a later one of its key.

    Two in three have the few exponents of bfloat16 KV, so that a store may compress them.
    """
    data = bytearray(random.Random(f"{number} {serial}").randbytes(size - 8))
    if serial % 3:
        data[1::2] = data[1::2].translate(_HIGH_BYTES)
    return serial.to_bytes(8) + data


@dataclass
class Ledger:
    """Blocks go by number, and each put of one has a serial number."""

    sizes: list = field(default_factory=list)
    """Of each put so far, by serial."""
    flushed: dict = field(default_factory=dict)
    """The serial that each of these blocks must have."""
    deleted: dict = field(default_factory=dict)
    """Puts of the block with a lower serial were deleted, and that was flushed."""
    hot: set = field(default_factory=set)
    """Pinned and in use, so that compaction has to move them."""
    tags: dict = field(default_factory=dict)
    """The block's number, labels and name, for each serial that has labels."""
    kept: dict = field(default_factory=dict)
    """The serial of each block that must be there, and kept."""
    unsure_kept: dict = field(default_factory=dict)
    """The same, of those whose `keep` has not returned."""
    limits: frozenset = frozenset([None])
    """What the quota may be."""
    purging: tuple | None = None
    """Of a purge that has not returned: the tenant, whether it erases, and the next serial."""
    purges: tuple = ()
    """The same of each that has, and whether it reached all drives."""

    def narrowed(self, numbers):
        flushed = self.flushed.copy()
        kept = {number: flushed[number] for number in numbers if number in flushed}
        # In this order, since a promise is made before its doubt is struck out.
        doubts = {"purging": self.purging, "unsure_kept": self.unsure_kept.copy()}
        copies = {name: getattr(self, name).copy() for name in ("deleted", "hot", "kept")}
        return replace(self, flushed=kept, **doubts, **copies)


class Workload:
    """Calls `publish` before it withdraws a promise, and after the store has made one."""

    def __init__(self, store, ledger, rng, sizes=MIXED_SIZES, publish=lambda: None):
        self.store, self.ledger, self.rng = store, ledger, rng
        self._sizes, self._publish = sizes, publish
        self._unflushed, self._deleting, self._spare = {}, {}, []
        ledger.hot &= ledger.flushed.keys()
        self._pins = {number: self._pin(number) for number in ledger.hot}

    def step(self):
        actions = (self.put, self.delete, self.read, self.flush)
        self.rng.choices(actions, (10, 2, 1, 2))[0]()

    def put(self, count=None):
        rng, ledger = self.rng, self.ledger
        made = {}
        for _ in range(count or rng.randint(1, 4)):
            serial = len(ledger.sizes)
            ledger.sizes.append(rng.choice(self._sizes))
            made[self._spare.pop() if self._spare and rng.random() < 0.3 else serial] = serial
        if len(ledger.hot) < _HOT_BLOCKS and rng.random() < 0.5:
            first = next(iter(made))
            self._pins[first] = self._pin(first)
            ledger.hot.add(first)
        self._publish()
        blocks = [payload(number, serial, ledger.sizes[serial]) for number, serial in made.items()]
        put = rng.choice((self.store.put, self.store.put_nowait))
        for number, status in zip(made, put(map(key, made), blocks), strict=True):
            if status is kvflash.PutStatus.STORED:
                self._unflushed[number] = made[number]

    def delete(self, numbers=None):
        ledger = self.ledger
        if numbers is None:
            known = [*ledger.hot, *[*ledger.flushed, *self._unflushed][-40:]]
            numbers = set(self.rng.sample(known, min(len(known), 2)))
        for number in numbers:
            ledger.flushed.pop(number, None)
            ledger.hot.discard(number)
            self._unflushed.pop(number, None)
            self._deleting[number] = len(ledger.sizes)
        self._publish()
        self.store.delete(map(key, numbers))
        self._spare += set(numbers) - set(self._spare)
        for number in self._pins.keys() & numbers:
            self._pins.pop(number).close()

    def read(self):
        check_blocks(self.store, self.ledger, sorted(self.ledger.hot))

    def flush(self):
        self.store.flush()
        self.ledger.flushed |= self._unflushed
        self.ledger.deleted |= self._deleting
        self._unflushed, self._deleting = {}, {}
        self._publish()

    def _pin(self, number):
        pin = contextlib.ExitStack()
        pin.enter_context(self.store.pin([key(number)]))
        return pin


@functools.cache
def cached_key(number):
    return key(number)


def run_fsck(paths, *flags):
    """The exit status and the report."""
    with contextlib.redirect_stdout(io.StringIO()) as out:
        status = fsck.main([*map(str, paths), "--json", *flags])
    return status, json.loads(out.getvalue() or "null")


def check_fsck(paths):
    if made := [path for path in paths if log_file(path).exists()]:
        status, report = run_fsck(made)
        assert status == 0 or _only_garbled(report), f"fsck finds damage: {status}, {report}"


def _only_garbled(report):
    """Noise in a superblock copy, beside one that says "closed", cannot be told from damage."""
    if not report or report["damaged"] != 1:
        return False
    (finding,) = (each for each in report["findings"] if each["damage"])
    data = log_file(Path(finding["path"])).read_bytes()
    return finding["kind"] == "superblock" and NOISE in data[:PAGE] + data[-PAGE:]


def check_blocks(store, ledger, numbers=None):
    """Reads the blocks, by default all that were ever put, and gives the flushed that miss."""
    everything = numbers is None
    numbers = range(len(ledger.sizes)) if everything else numbers
    missing = []
    for number, view in zip(numbers, store.get(map(cached_key, numbers)), strict=True):
        if view is None:
            missing += [number] if number in ledger.flushed else []
            continue
        serial = int.from_bytes(view[:8])
        assert serial < len(ledger.sizes), f"block {number} has wrong bytes"
        assert view == payload(number, serial, ledger.sizes[serial]), f"{number} has wrong bytes"
        assert serial >= ledger.deleted.get(number, 0), f"deleted block {number} is back"
        assert serial == ledger.flushed.get(number, serial), f"block {number} is an older one"
    assert not ledger.hot.intersection(missing), f"flushed blocks are lost: {missing}"
    return missing


def check_store(store, ledger, may_evict=False):
    missing = check_blocks(store, ledger)
    stats = store.stats()
    assert not stats.corrupt_blocks, "a listed block fails its checksum"
    assert may_evict or len(missing) <= stats.evicted_blocks, f"flushed blocks are lost: {missing}"


def check_files(store, paths):
    """The files take up the capacity, but for a part of a segment each, and nothing else does."""
    assert all(os.listdir(path) == ["kvflash.log"] for path in paths), "a draft is left"
    used = sum(log_file(path).stat().st_size for path in paths)
    capacity = store.stats().capacity_bytes
    assert 0.84 * capacity < used <= capacity, f"space is leaked: {used} bytes of {capacity}"


def check_room(store, drives, share=1.0):
    room, fresh = _room(store), _fresh_room(store.stats().capacity_bytes, drives)
    assert room >= share * fresh, f"space is leaked: {room} blocks fit, and {fresh} in a new store"


def _room(store):
    """How many pinned blocks it takes."""
    chain = keys(-1 - store.stats().capacity_bytes // _FILL_BYTES, -1)
    with store.pin(chain):
        store.put(chain, [bytes(_FILL_BYTES)] * len(chain))
        for each in chain * 2:  # That put ended at the first drive that was full of pins.
            if store.put([each], [bytes(_FILL_BYTES)]) == [kvflash.PutStatus.STORED]:
                store.flush()
        store.flush()
        return sum(each in store for each in chain)


@functools.cache
def _fresh_room(capacity, drives):
    with tempfile.TemporaryDirectory() as root:
        paths = [Path(root, str(number)) for number in range(drives)]
        with kvflash.open_sync(paths, capacity) as store:
            return _room(store)
