import gc
import weakref

import pytest
import torch

import kvflash
from kvflash.paged import PagePool, PoolFullError, Step
from kvflash.paged.layout import Layout, Plane
from kvflash.policy.lru import LruPolicy
from tests.paged.rig import (
    BLOCK_BYTES,
    LAYERS,
    assert_holds,
    assert_no_page_leaks,
    contents,
    exact,
    fill,
    make_pool,
    project,
    run,
)

A, B, C = (list(range(start, start + 17)) for start in (0, 100, 200))  # Four blocks and a token.
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


@pytest.fixture
def kv(path):
    with kvflash.open_sync(path, "8MiB") as store:
        yield store


def pooled(pool, tokens):
    return [key in pool for key in pool.namespace.keys(tokens)]


def test_sequences_with_one_prefix_hold_it_once():
    pool = make_pool(16)
    fill(pool, A)
    second = pool.open([*A[:10], 7, 7])
    assert second.tokens == 8
    assert pool.stats().held_bytes == 5 * BLOCK_BYTES
    assert_holds(second, exact(A[:8]))


def test_a_prefix_computed_twice_in_one_step_is_held_once():
    pool = make_pool(16)
    run([pool.open(), pool.open()], [A, A])
    assert pool.stats().held_bytes == 6 * BLOCK_BYTES


def test_open_leaves_a_token_to_compute():
    pool = make_pool(16)
    fill(pool, A)
    assert [pool.open(A[:count]).tokens for count in (0, 1, 16, 17)] == [0, 0, 12, 16]


def test_a_fork_copies_only_the_page_that_it_writes():
    pool = make_pool(16)
    first = fill(pool, A)
    second = first.fork()
    assert pool.stats().held_bytes == 5 * BLOCK_BYTES
    run([second], [[1]])
    run([first], [[2]])
    assert pool.stats().held_bytes == 6 * BLOCK_BYTES
    assert_holds(first, exact([*A, 2]))
    assert_holds(second, exact([*A, 1]))


def test_a_freed_block_is_findable_until_its_pages_are_reused_tail_first():
    pool = make_pool(8)
    fill(pool, A).close()
    assert (pool.stats().held_bytes, pool.stats().idle_bytes) == (0, 4 * BLOCK_BYTES)
    assert pool.available_blocks == 8
    fill(pool, B).close()
    assert pooled(pool, A) == [True, True, True, False]
    assert_holds(pool.open(A), exact(A[:12]))
    assert (pool.stats().evicted_blocks, pool.stats().pool_hits) == (1, 3)


@pytest.mark.parametrize(("policy", "victim"), [("lru", B), ("fifo", A), (LruPolicy, B)])
def test_the_policy_chooses_what_is_evicted(policy, victim):
    pool = make_pool(9, policy=policy)
    for tokens in (A, B, A, C[:5]):
        fill(pool, tokens).close()
    assert [tokens for tokens in (A, B) if not all(pooled(pool, tokens))] == [victim]


def test_a_policy_that_offers_nothing_does_not_stall_the_pool():
    class OffersNothing(LruPolicy):
        def get_eviction_actions(self, expected_ratio):
            return []

    pool = make_pool(5, policy=OffersNothing())
    fill(pool, A).close()
    assert_holds(fill(pool, B), exact(B))


def test_a_policy_that_fails_to_take_note_costs_no_kv_and_no_page(caplog):
    class Failing(LruPolicy):
        def on_keys_removed(self, keys):
            raise KeyError

    pool = make_pool(5, policy=Failing())
    fill(pool, A).close()
    with fill(pool, B) as sequence:
        assert_holds(sequence, exact(B))
    assert pool.stats().held_bytes == 0
    assert "eviction policy failed" in caplog.text


@pytest.mark.parametrize("device", DEVICES)
def test_evicted_blocks_are_offloaded_and_come_back_bit_for_bit(kv, device):
    pool = make_pool(5, kv, device)
    for tokens in (A, B):
        fill(pool, tokens).close()
    assert not any(pooled(pool, A))
    assert_holds(pool.open(A), exact(A[:16]))
    assert pool.stats().store_hits == 4
    assert (kv.stats().looked_up_blocks, kv.stats().found_blocks) == (12, 4)  # Only by `open`.


def test_blocks_are_offloaded_only_once_the_pool_is_nearly_full_and_stay_findable(kv):
    pool = make_pool(16, kv)
    for tokens in (A, B, C):
        fill(pool, tokens).close()
    assert len(kv) == 0
    fill(pool, range(300, 312))
    assert [key in kv for key in pool.namespace.keys(A)] == [False, False, False, True]
    assert all(pooled(pool, A))


def test_a_step_never_waits_for_the_store_and_saves_the_head_first(path, monkeypatch):
    with kvflash.open_sync(path, "8MiB", staging="8KiB") as store:
        pool = make_pool(5, store)
        fill(pool, A).close()
        sequence = pool.open()
        for waiting in ("put", "flush", "get_into", "submit_put", "submit_get_into"):
            monkeypatch.setattr(store, waiting, None)
        run([sequence], [B])
        assert [key in store for key in pool.namespace.keys(A)] == [True, True, False, False]


def test_a_prefix_is_put_together_from_the_pool_and_the_store_up_to_a_gap(kv):
    pool = make_pool(6, kv)
    for tokens in (A, B):
        fill(pool, tokens).close()
    assert pooled(pool, A) == [True, False, False, False]
    kv.delete(pool.namespace.keys(A)[3:])
    assert_holds(pool.open(A), exact(A[:12]))
    assert (pool.stats().pool_hits, pool.stats().store_hits) == (1, 2)


def test_a_block_that_fails_to_read_ends_the_prefix(kv, monkeypatch):
    pool = make_pool(5, kv)
    for tokens in (A, B):
        fill(pool, tokens).close()
    read = kv.submit_get_into

    def lose_one(keys, buffers):
        kv.delete(keys[2:3])
        return read(keys, buffers)

    monkeypatch.setattr(kv, "submit_get_into", lose_one)
    sequence = pool.open(A)
    assert_holds(sequence, exact(A[:8]))
    assert_no_page_leaks(pool, [sequence])


def test_flushed_blocks_serve_another_pool_after_a_restart(path, monkeypatch):
    monkeypatch.setattr("kvflash.paged.stager.BATCH_BYTES", 3 * BLOCK_BYTES)
    with kvflash.open_sync(path, "8MiB", staging="8KiB") as store:
        pool = make_pool(16, store)
        fill(pool, A)
        pool.flush()
    with kvflash.open_sync(path) as store:
        assert_holds(make_pool(4, store).open(A), exact(A[:16]))


@pytest.mark.parametrize("device", DEVICES)
def test_a_codec_packs_what_is_offloaded_and_exact_pools_never_see_it(kv, device):
    pool = make_pool(5, kv, device, codec="int8")
    fill(pool, A)
    pool.flush()
    assert kv.sizes(pool.namespace.keys(A))[0] < BLOCK_BYTES / 2
    restored = contents(make_pool(5, kv, device, codec="int8").open(A))
    torch.testing.assert_close(restored, exact(A[:16]), atol=0.02, rtol=0)
    assert make_pool(5, kv, device).open(A).tokens == 0


def test_a_full_pool_says_so_and_loses_nothing(kv):
    pool = make_pool(6, kv)
    fill(pool, B).close()
    first = fill(pool, A)
    second = first.fork()
    with pytest.raises(PoolFullError, match="close or compress a sequence"):
        run([first, second], [[1], [2] * 4])
    with pytest.raises(PoolFullError):
        pool.open(B)
    assert_no_page_leaks(pool, [first, second])
    run([first, second], [[1], [2]])
    assert_holds(second, exact([*A, 2]))


def test_a_closed_store_raises_and_loses_nothing(kv):
    pool = make_pool(6, kv)
    fill(pool, A).close()
    sequence = fill(pool, B[:3])
    kv.close()
    with pytest.raises(kvflash.StoreClosedError):
        run([sequence], [B[3:]])
    assert all(pooled(pool, A))
    assert_no_page_leaks(pool, [sequence])


def test_a_nan_in_one_sequence_reaches_no_other():
    pool = make_pool(2)
    with pool.open() as poisoned, Step([poisoned], [A[:7]]) as step:
        for layer in range(LAYERS):
            step.attend(layer, *(part[layer] * torch.nan for part in project(A[:7])))
    assert run([fill(pool, B[:5])], [[1]])[0].isfinite().all()


def test_a_step_that_skips_a_layer_is_undone():
    pool = make_pool(8)
    sequence = fill(pool, A[:3])
    with pytest.raises(ValueError, match="layer 1"), Step([sequence], [A[3:]]) as step:
        step.attend(0, *(part[0, :, 3:] for part in project(A)))
    assert sequence.tokens == 3
    assert not any(pooled(pool, A))
    assert_no_page_leaks(pool, [sequence])


def test_a_pool_made_in_inference_mode_works_outside_it(kv):
    with torch.inference_mode():
        pool = make_pool(5, kv)
        fill(pool, A).close()
    fill(pool, B).close()
    assert_holds(fill(pool, A), exact(A))


def test_a_dropped_pool_gives_its_memory_back_at_once(kv):
    pool = make_pool(8, kv)
    keys = weakref.ref(pool.kv[0])
    gc.disable()
    try:
        fill(pool, A).close()
        del pool
        assert keys() is None
    finally:
        gc.enable()


def test_misused_sequences_are_refused():
    pool = make_pool(8)
    sequence, closed = pool.open(), pool.open()
    closed.close()
    for sequences, token_ids, message in [
        ([closed], [[1]], "closed"),
        ([sequence, sequence], [[1], [2]], "only once"),
        ([sequence, make_pool(1).open()], [[1], [2]], "one pool"),
        ([sequence], [[]], "one or more tokens"),
        ([sequence], [[1], [2]], "one or more tokens"),
        ([sequence], [1], "list of tokens"),
        ([sequence], ["text"], "tokenize"),
        (sequence, [[1]], "must be a list"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message), Step(sequences, token_ids):
            pass
    with pytest.raises(ValueError, match="in a step"), Step([sequence], [[1]]):
        sequence.fork()
    with pytest.raises(ValueError, match="keys must be"), Step([sequence], [[1]]) as step:
        step.attend(0, *(part[0] for part in project([1, 2])))
    assert_no_page_leaks(pool, [sequence])


async def test_an_asyncio_store_is_refused(store):
    with pytest.raises(TypeError, match=r"open_sync.*not Store"):
        make_pool(4, store)


def test_pools_that_cannot_work_are_refused(kv):
    plane, wide = Plane(2, 8, torch.float32), Plane(4, 8, torch.float32)
    layout = Layout((plane,) * 4, 4, "cpu")
    for given, options, message in [
        (Layout((plane, plane, wide, wide), 4, "cpu"), {}, "same heads"),
        (Layout((plane,) * 4, 4, "cpu", layers=[0]), {}, "store them all"),
        (Layout((plane,) * 4, 8192, "cpu"), {}, "lower block_tokens"),
        (layout, {"capacity": 100}, "must hold a block"),
        (layout, {"policy": "newest"}, "one of lru"),
        (layout, {"policy": 3}, "a name, a policy"),
        (layout, {"store": "kv"}, "open_sync"),
        (Layout((plane,) * 4, 4, "cpu", codec="int8"), {"namespace": layout.namespace("m")}, "not"),
    ]:
        usual = {"namespace": given.namespace("m"), "store": kv, "capacity": "4MiB"}
        with pytest.raises((ValueError, TypeError), match=message):
            PagePool(given, **usual | options)
