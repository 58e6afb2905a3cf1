"""Seeded walks through all that a pool can do, beside plain lists of what each head should hold."""

import contextlib
import random

import pytest
import torch

import kvflash
from kvflash.paged import PoolFullError, Step, compress
from kvflash.paged.compression import evict
from kvflash.policy.names import POLICIES
from tests.paged import rig


class Walk:
    def __init__(self, pool, seed):
        self.pool, self.draw = pool, random.Random(seed)
        self.expected, self.histories = {}, [[]]
        self.generator = torch.Generator().manual_seed(seed)

    def tokens(self):
        return self.draw.choices(range(2), k=self.draw.choice([1, 1, 1, 2, 5, 30]))

    def pick(self):
        return self.draw.choice(list(self.expected))

    def open(self):
        prompt = self.draw.choice(self.histories) + self.tokens()
        sequence = self.pool.open(prompt)
        self.expected[sequence] = rig.exact(prompt[: sequence.tokens])

    def fork(self):
        sequence = self.pick()
        self.expected[sequence.fork()] = self.expected[sequence]

    def close(self):
        sequence = self.pick()
        sequence.close()
        del self.expected[sequence]
        self.histories.append(sequence.token_ids)

    def step(self):
        batch = self.draw.sample(list(self.expected), self.draw.randint(1, len(self.expected)))
        for sequence, output in zip(
            batch, rig.run(batch, [self.tokens() for _ in batch]), strict=True
        ):
            count, lossy = output.shape[2], sequence.chain is None
            new = rig.exact(sequence.token_ids, lossy)
            heads = zip(self.expected[sequence], new, strict=True)
            self.expected[sequence] = [torch.cat([old, kv[-count:]]) for old, kv in heads]
            queries = rig.project(sequence.token_ids, lossy)[0][:, :, -count:].flatten(0, 1)
            for number, got in enumerate(output.flatten(0, 1)):
                keys, values = self.expected[sequence][number // rig.GROUP].chunk(2, 1)
                hidden = torch.ones(count, len(keys)).triu(len(keys) - count + 1).bool()
                logits = (queries[number] @ keys.T / rig.CHANNELS**0.5).masked_fill(hidden, -1e9)
                assert torch.allclose(got, logits.softmax(1) @ values, atol=1e-5)

    def fail_a_step(self):
        with contextlib.suppress(InterruptedError), Step([self.pick()], [self.tokens()]):
            raise InterruptedError

    def evict_at_random(self):
        if not (sequence := self.pick()).tokens:
            return
        ends = torch.from_numpy(sequence.lengths)[..., None]
        slots = torch.arange(sequence.table.shape[2] * rig.SIZE)
        rates = torch.rand(ends.shape, generator=self.generator) * 1.5
        keep = torch.rand(*ends.shape[:2], len(slots), generator=self.generator) < rates
        keep = (keep | (slots == ends - 1)) & (slots < ends)
        evict(sequence, keep)
        if sequence.chain is None:
            sequence.queries = None  # Their own KVs may be gone, as they never are in `compress`.
        heads = zip(self.expected[sequence], keep.flatten(0, 1), strict=True)
        self.expected[sequence] = [kv[kept[: len(kv)]] for kv, kept in heads]

    def compress(self):
        if (sequence := self.pick()).queries is None:
            return
        compress(sequence, self.draw.choice([1.2, 2, 8]), uniform=self.draw.random() < 0.3)
        after = rig.contents(sequence)
        for old, new in zip(self.expected[sequence], after, strict=True):
            rest = iter(old.tolist())
            assert all(kv in rest for kv in new.tolist())
            assert torch.equal(new[:4], old[:4]) and torch.equal(new[-32:], old[-32:])
        self.expected[sequence] = after


@pytest.mark.parametrize(("policy", "offloads"), [("lru", False), *((p, True) for p in POLICIES)])
def test_no_surviving_kv_is_lost_and_no_page_leaks(path, policy, offloads):
    with kvflash.open_sync(path, "16MiB") as store:
        pool = rig.make_pool(48, store if offloads else None, policy=policy)
        walk = Walk(pool, seed=2 * list(POLICIES).index(policy) + offloads)
        moves = [walk.open, walk.fork, walk.close, walk.fail_a_step, walk.evict_at_random]
        moves += [walk.open, walk.close, walk.compress, *[walk.step] * 4]
        for _ in range(300):
            with contextlib.suppress(PoolFullError):
                (walk.draw.choice(moves) if walk.expected else walk.open)()
            rig.assert_no_page_leaks(pool, walk.expected)
            for sequence, expected in walk.expected.items():
                rig.assert_holds(sequence, expected)
            if len(walk.expected) > 3 or not pool.available_blocks:
                walk.close()
        while walk.expected:
            walk.close()
        assert pool.stats().held_bytes == 0
        assert pool.stats().evicted_blocks and pool.stats().pool_hits
        assert bool(pool.stats().store_hits) == offloads
        pool.flush()
        for reader in (pool, rig.make_pool(48, store)):
            for tokens in walk.histories:
                with reader.open(tokens[: 48 * rig.SIZE]) as sequence:
                    rig.assert_holds(sequence, rig.exact(tokens[: sequence.tokens]))
