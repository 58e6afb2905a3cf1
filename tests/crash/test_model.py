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
from tests.support import KIB, MIB, fill, key, keys, readable

NUMBERS = range(12)
# All twelve blocks fit the smallest store together, so only `churn` gives cause to evict.
SIZES = st.sampled_from([8, 4095, 4096, 4097, 20_000, 40_000])
CHAINS = st.lists(st.sampled_from(NUMBERS), min_size=1, max_size=6)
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


class StoreAndModel(RuleBasedStateMachine):
    def __init__(self, parent):
        super().__init__()
        self.path = Path(tempfile.mkdtemp(dir=parent))
        self.store = None
        self.blocks = {}
        self.evictable = set()  # Those that other blocks have pushed back since their last put.
        self.pins = []
        self.serial = 1000

    @initialize(options=OPTIONS)
    def open(self, options):
        self.options = options
        self.store = kvflash.open_sync(self.path, MIB, **options)

    def teardown(self):
        if self.store:
            self.store.close()
        shutil.rmtree(self.path)

    @rule(chain=CHAINS, size=SIZES, start=st.integers(0, 2), wait=st.booleans())
    def put(self, chain, size, start, wait):
        self.serial += 1
        tail = chain[start:]
        blocks = [payload(number, self.serial, size) for number in tail]
        put = self.store.put if wait else self.store.put_nowait
        statuses = put(map(key, chain), blocks, start=len(chain) - len(tail))
        for number, block, status in zip(tail, blocks, statuses, strict=True):
            if status is PutStatus.DROPPED:
                assert not wait and "staging" in self.options
                continue
            if status is PutStatus.STORED:
                assert number not in self.blocks or number in self.evictable
                self.blocks[number] = block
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
        for number in chain:
            self.blocks.pop(number, None)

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
        self.store = kvflash.open_sync(self.path, capacity, resize=True, **options)
        assert self.store.stats().capacity_bytes == (capacity or before)
        check_files(self.store, [self.path])
        self.get(NUMBERS)

    @invariant()
    def agree_on_what_is_there(self):
        for number, size in zip(NUMBERS, self.store.sizes(keys(len(NUMBERS))), strict=True):
            if size is None:
                self._expect(number, None)
            else:
                assert size == len(self.blocks[number])
        stats = self.store.stats()
        assert not stats.corrupt_blocks

    def _pinned(self):
        return {number for numbers, _ in self.pins for number in numbers}

    def _expect(self, number, view):
        if view is None and number in self.evictable:
            self.blocks.pop(number, None)
        assert view == self.blocks.get(number)


def test_store_behaves_like_a_dict_that_may_evict(memory_path, long):
    run_state_machine_as_test(
        lambda: StoreAndModel(memory_path),
        settings=settings(
            max_examples=300 if long else 20,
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
