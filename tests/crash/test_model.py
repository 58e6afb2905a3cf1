"""The store against a dict, under any order of calls, reopenings and resizes."""

import contextlib
import shutil
import tempfile
from pathlib import Path

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import kvflash
from kvflash import PutStatus
from tests.crash.workload import check_files, check_fsck, payload
from tests.support import KIB, MIB, fill, key, keys, log_file, readable

NUMBERS = range(12)
# All twelve blocks fit the smallest store together, so only `churn` gives cause to evict.
SIZES = st.sampled_from([8, 4095, 4096, 4097, 20_000, 40_000])
CHAINS = st.lists(st.sampled_from(NUMBERS), min_size=1, max_size=6)
LABEL_SETS = [{}, {"tenant": "a"}, {"tenant": "a", "model": "m"}, {"tenant": "b", "x": "x" * 500}]
# None of these selects the blocks of `churn`.
LIMITED = [{"tenant": "a"}, {"tenant": "b"}, {"tenant": "a", "model": None}]
SELECTORS = st.sampled_from([*LIMITED, {"model": "m"}, {"tenant": None}])
OPTIONS = st.sampled_from(
    [
        {},
        {"staging": 48 * KIB},
        {"ram": 64 * KIB},
        {"ram": 4 * MIB},
        {"ram": 64 * KIB, "write_back": True},
        {"ram": 4 * MIB, "write_back": True},
    ]
)


def selects(selector, labels):
    return all(labels.get(name) == value for name, value in selector.items())


class StoreAndModel(RuleBasedStateMachine):
    def __init__(self, parent):
        super().__init__()
        self.path = Path(tempfile.mkdtemp(dir=parent))
        self.store = None
        self.blocks = {}
        self.evictable = set()  # Those that other blocks have pushed back since their last put.
        self.pins = []
        self.tags = {}  # The labels and the name of each number's latest block.
        self.history = []  # The labels and the bytes of each block that was ever stored.
        self.kept = set()
        self.limits = {}  # By position in `LIMITED`: the limit, and what pins held past it.
        self.serial = 1000

    @initialize(options=OPTIONS, has_tenants=st.sampled_from([True, True, False]))
    def open(self, options, has_tenants):
        self.options = options
        self.store = kvflash.open_sync(self.path, MIB, compress=False, **options)
        if has_tenants:  # Or few runs would have anything to purge or to limit.
            self.set_quota(0, 64 * KIB)
            for number in range(6):
                self.put([number], 20_000, 0, "submit_put", LABEL_SETS[1 + number % 3])
            self.flush()

    def teardown(self):
        if self.store:
            self.store.close()
        shutil.rmtree(self.path)

    @rule(
        chain=CHAINS,
        size=SIZES,
        start=st.integers(0, 2),
        call=st.sampled_from(["put", "put_nowait", "submit_put"]),
        labels=st.sampled_from(LABEL_SETS),
    )
    def put(self, chain, size, start, call, labels):
        self.serial += 1
        tail = chain[start:]
        blocks = [payload(number, self.serial, size) for number in tail]
        name = b"name %d" % self.serial * (self.serial % 9) if call == "submit_put" else b""
        names = {"names": [name] * len(tail)} if name else {}
        put = getattr(self.store, call)
        result = put(map(key, chain), blocks, start=len(chain) - len(tail), labels=labels, **names)
        statuses = result.result() if call == "submit_put" else result
        quotas = [LIMITED[i] for i in self.limits if selects(LIMITED[i], labels)]
        for selector in quotas:
            self.evictable |= self._selected(selector) - self._pinned() - set(chain)
        for number, block, status in zip(tail, blocks, statuses, strict=True):
            if status is PutStatus.DROPPED:
                assert quotas or (call == "put_nowait" and "staging" in self.options)
                continue
            if status is PutStatus.STORED:
                assert number not in self.blocks or number in self.evictable
                self.blocks[number], self.tags[number] = block, (labels, name)
                self.history.append((labels, block))
            assert number in self.blocks
            self.evictable.discard(number)

    @rule(chain=CHAINS)
    def get(self, chain):
        for number, view in zip(chain, self.store.get(map(key, chain)), strict=True):
            self._expect(number, view)

    @rule(chain=CHAINS)
    def get_prefix(self, chain):
        views = self.store.get_prefix(map(key, chain))
        for number, view in zip(chain, [*views, None], strict=False):
            self._expect(number, view)

    @rule(chain=CHAINS)
    def get_into(self, chain):
        buffers = [bytearray(len(self.blocks.get(number, b"?"))) for number in chain]
        hits = self.store.get_into(map(key, chain), buffers)
        for number, buffer, hit in zip(chain, buffers, hits, strict=True):
            self._expect(number, buffer if hit else None)

    @rule(chain=CHAINS)
    def delete(self, chain):
        self.store.delete(map(key, chain))
        self._forget(chain)

    @rule(selector=SELECTORS, erase=st.booleans())
    def purge(self, selector, erase):
        self.store.flush()  # Then nothing is evicted until the count is taken.
        count = sum(row.blocks for row in self.store.usage() if selects(selector, row.labels))
        assert self.store.purge(selector, erase=erase) == kvflash.PurgeResult(count, [])
        assert not any(selects(selector, row.labels) for row in self.store.usage())
        self._forget(self._selected(selector))
        if erase:
            raw = log_file(self.path).read_bytes()
            starts = {raw[at : at + 16] for at in range(0, len(raw), 4096)}
            for labels, block in self.history:
                pieces = {block[at : at + 16] for at in range(0, len(block) - 15, 4096)}
                assert not (selects(selector, labels) and pieces & starts)

    @rule(which=st.integers(0, 2), limit=st.sampled_from([None, 8 * KIB, 64 * KIB, MIB]))
    def set_quota(self, which, limit):
        self.store.set_quota(LIMITED[which], limit)
        self.limits.pop(which, None)
        if limit:
            selected = self._selected(LIMITED[which])
            self.limits[which] = limit, self._bytes_in_pages(selected & self._pinned())
            if self._bytes_in_pages(selected) > limit:
                self.evictable |= selected - self._pinned()

    @rule(chain=CHAINS, for_s=st.sampled_from(["1d", "1d", 0]))
    def keep(self, chain, for_s):
        self.store.keep(map(key, chain), for_s)
        if for_s:
            self.kept |= set(chain)
        else:
            self.evictable |= self.kept & set(chain)
            self.kept -= set(chain)

    @rule(chain=CHAINS)
    def touch(self, chain):
        self.store.touch(map(key, chain))

    @rule(chain=CHAINS)
    def prefetch(self, chain):
        assert self.store.prefetch(map(key, chain)) <= self.store.match(map(key, chain))

    @rule()
    def flush(self):
        self.store.flush()

    @rule(chain=CHAINS)
    def pin(self, chain):
        self.pins.append((set(chain), pin := contextlib.ExitStack()))
        pin.enter_context(self.store.pin(map(key, chain)))

    @precondition(lambda self: self.pins)
    @rule()
    def unpin(self):
        numbers, pin = self.pins.pop(0)
        pin.close()
        self.evictable |= numbers - self._pinned()

    @rule(count=st.sampled_from([5, 20, 50]))
    def churn(self, count):
        """Other blocks come, enough of them to have compaction run."""
        self.evictable |= set(NUMBERS) - self._pinned()
        numbers = range(self.serial, self.serial + count)
        self.serial += count
        fill(self.store, numbers, 24 * KIB)
        assert numbers[-1] in readable(self.store, numbers, 24 * KIB)

    @rule(options=OPTIONS, capacity=st.sampled_from([None, None, MIB, 2 * MIB, 18 * MIB]))
    def reopen(self, options, capacity):
        before = self.store.stats().capacity_bytes
        self.store.close()
        check_fsck([self.path])
        if capacity and capacity < before:
            self.evictable |= set(NUMBERS)
        self.options, self.pins = options, []
        self.store = kvflash.open_sync(self.path, capacity, resize=True, compress=False, **options)
        assert self.store.stats().capacity_bytes == (capacity or before)
        check_files(self.store, [self.path])
        for which in self.limits:  # Pins may have held blocks past a quota.
            self.evictable |= self._selected(LIMITED[which]) - self.kept
        self.get(NUMBERS)
        self.kept &= self.blocks.keys()
        assert self.store.stats().pinned_bytes == self._bytes_in_pages(self.kept)

    @invariant()
    def agree_on_what_is_there(self):
        for number, size in zip(NUMBERS, self.store.sizes(keys(len(NUMBERS))), strict=True):
            if size is None:
                self._expect(number, None)
            else:
                assert size == len(self.blocks[number])
        stats = self.store.stats()
        assert not stats.corrupt_blocks

    @invariant()
    def agree_on_labels_names_and_quotas(self):
        # Compaction may evict between the two looks.
        most, usage = self._named(), self.store.usage()
        quotas = {LIMITED.index(quota.labels): quota for quota in self.store.quotas()}
        least = self._named()
        assert all(name == self.tags[number][1] for number, name in most.items())
        for labels in [row.labels for row in usage] + [self.tags[number][0] for number in least]:
            low, high = (
                sum(len(self.blocks[n]) for n in numbers if self.tags[n][0] == labels)
                for numbers in (least, most)
            )
            stored_bytes = sum(row.stored_bytes for row in usage if row.labels == labels)
            assert low <= stored_bytes and (stored_bytes <= high or not labels)
        assert quotas.keys() == self.limits.keys()
        for which, (limit, pinned_bytes) in self.limits.items():
            assert quotas[which].limit_bytes == limit
            low = self._bytes_in_pages(self._selected(LIMITED[which]) & least.keys())
            assert low <= quotas[which].used_bytes <= max(limit, pinned_bytes)

    def _named(self):
        events = self.store.watch()
        names = {each.key: each.name for step in iter(events.take, []) for each in step}
        events.close()
        return {number: names[key(number)] for number in NUMBERS if key(number) in names}

    def _selected(self, selector):
        return {number for number in self.blocks if selects(selector, self.tags[number][0])}

    def _bytes_in_pages(self, numbers):
        return sum(-(-len(self.blocks[number]) // 4096) * 4096 for number in numbers)

    def _forget(self, numbers):
        for number in numbers:
            self.blocks.pop(number, None)
            self.kept.discard(number)

    def _pinned(self):
        return self.kept.union(*(numbers for numbers, _ in self.pins))

    def _expect(self, number, view):
        if view is None and number in self.evictable:
            self.blocks.pop(number, None)
        assert view == self.blocks.get(number)


def test_store_behaves_like_a_dict_that_may_evict(memory_path, long):
    run_state_machine_as_test(
        lambda: StoreAndModel(memory_path),
        settings=settings(
            max_examples=300 if long else 30,
            stateful_step_count=30,
            derandomize=True,
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        ),
    )


def test_block_that_only_ram_had_is_durable_once_put_again(open_sync):
    with open_sync(MIB, ram="8MiB") as store:
        fill(store, range(40))
        assert store.put([key(0)], [b"as good as the first"]) == [PutStatus.DUPLICATE]
    with open_sync() as store:
        assert readable(store, [0]) == [0]
