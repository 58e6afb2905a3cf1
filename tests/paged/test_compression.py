import math

import numpy as np
import pytest
import torch

import kvflash
from kvflash.paged import PoolFullError, compress
from kvflash.paged.compression import POOLED_TOKENS, free, move, plan, score, select
from tests.paged.rig import (
    BLOCK_BYTES,
    CHANNELS,
    GROUP,
    HEADS,
    LAYERS,
    SIZE,
    assert_holds,
    assert_no_page_leaks,
    contents,
    exact,
    fill,
    make_pool,
    project,
    run,
)

TOKENS = list(range(320))  # 80 blocks.


def test_the_score_is_squared_attention_of_recent_queries_summed_over_a_group_and_pooled():
    sequence = fill(make_pool(32), TOKENS[:50])
    for token in TOKENS[50:60]:
        run([sequence], [[token]])
    queries, keys, _ = project(TOKENS[:60])
    squared = torch.zeros(LAYERS, HEADS, 60)
    for layer, head, position in np.ndindex(LAYERS, HEADS * GROUP, 60):
        if position >= 60 - 32:
            logits = keys[layer, head // GROUP, : position + 1] @ queries[layer, head, position]
            squared[layer, head // GROUP, : position + 1] += (logits / CHANNELS**0.5).softmax(
                0
            ) ** 2
    reach, scores = POOLED_TOKENS // 2, score(sequence)
    for slot in range(4, 60):
        around = squared[:, :, max(4, slot - reach) : slot + reach + 1]
        torch.testing.assert_close(scores[:, :, slot], around.amax(2))


@pytest.mark.parametrize(
    ("uniform", "kept"),
    [
        (False, [[0, 1, 2, 3, 5, 6, 8, 9, 10, 11], [0, 1, 2, 3, 10, 11]]),
        (True, [[0, 1, 2, 3, 5, 8, 10, 11], [0, 1, 2, 3, 4, 9, 10, 11]]),
    ],
)
def test_select_keeps_the_first_the_latest_and_the_best_pages(uniform, kept):
    scores = torch.tensor(
        [[[0, 0, 0, 0, 1, 9, 6, 2, 8, 5, 0, 0], [0, 0, 0, 0, 4, 1, 1, 2, 1, 3, 0, 0.0]]]
    )
    keep = select(scores, torch.tensor([[12, 12]]), pages=8, size=2, latest=2, uniform=uniform)
    assert [head.nonzero().flatten().tolist() for head in keep[0]] == kept


def test_plan_puts_survivors_first_in_order_and_leaves_whole_leading_pages_alone():
    keep = torch.tensor([[[1, 1, 1, 0, 0, 1], [1, 1, 1, 0, 0, 0], [0, 0, 0, 0, 1, 0]]]).bool()
    reordering = plan(keep, np.array([[6, 3, 5]]), size=2)
    assert reordering.sources.tolist() == [[[0, 1, 2, 5], [0, 1, 2, -1], [4, -1, -1, -1]]]
    assert reordering.lengths.tolist() == [[4, 3, 1]]
    assert reordering.intact.tolist() == [[1, 2, 0]]


def test_free_gives_pages_back_without_writing_and_move_then_fills_the_rest():
    pool = make_pool(8)
    sequence = fill(pool, TOKENS[:32])
    keep = (torch.arange(32) % 4 == 3).expand(LAYERS, HEADS, -1)
    reordering, before = plan(keep, sequence.lengths, SIZE), [half.clone() for half in pool.kv]
    old = free(sequence, reordering)
    assert pool.available_blocks == 6
    assert all(map(torch.equal, pool.kv, before))
    move(pool, reordering, old, sequence.table)
    assert_holds(sequence, [kv[3::4] for kv in exact(TOKENS[:32])])


@pytest.mark.parametrize("uniform", [False, True])
@pytest.mark.parametrize("ratio", [2, 4, 8])
def test_compressing_in_a_full_pool_frees_pages_that_another_sequence_can_fill(ratio, uniform):
    pool = make_pool(80)
    sequence = fill(pool, TOKENS)
    compress(sequence, ratio, uniform=uniform)
    assert sequence.held_bytes == pool.stats().held_bytes == 80 // ratio * BLOCK_BYTES
    kept = contents(sequence)
    other = fill(pool, range(1000, 1320 - 320 // ratio))
    assert_holds(sequence, kept)
    assert_no_page_leaks(pool, [sequence, other])


def test_rates_vary_by_layer_and_head_unless_uniform():
    varied = fill(make_pool(200), TOKENS)
    uniform = varied.fork()
    compress(varied, 2)
    compress(uniform, 2, uniform=True)
    assert len(np.unique(varied.lengths)) > 1
    assert np.unique(uniform.lengths).tolist() == [160]


def test_the_ratio_is_to_all_tokens_so_repeating_it_evicts_no_more():
    sequence = fill(make_pool(80), TOKENS)
    compress(sequence, 2)
    kept = contents(sequence)
    compress(sequence, 2)
    assert_holds(sequence, kept)


def test_protected_tokens_stay_at_any_ratio():
    sequence = fill(make_pool(80), TOKENS)
    compress(sequence, 1000)
    assert_holds(sequence, [torch.cat([kv[:4], kv[-32:]]) for kv in exact(TOKENS)])


def test_shared_pages_are_never_changed():
    pool = make_pool(100)
    first = fill(pool, TOKENS[:-1])
    second = first.fork()
    with pytest.raises(PoolFullError):
        compress(second, 2)
    assert_holds(second, exact(TOKENS[:-1]))
    compress(second, 4)
    assert_holds(first, exact(TOKENS[:-1]))
    assert_no_page_leaks(pool, [first, second])


def test_only_kv_from_before_the_compression_is_ever_found_or_stored(path):
    with kvflash.open_sync(path, "8MiB") as store:
        pool = make_pool(50, store)
        with fill(pool, TOKENS[:200]) as sequence:
            compress(sequence, 4)
            run([sequence], [TOKENS[200:]])
        pool.flush()
        assert len(store) == 50
        for reader in (pool, make_pool(80, store)):
            assert_holds(reader.open(TOKENS), exact(TOKENS[:200]))


def test_a_sequence_that_loses_nothing_stays_exact():
    pool = make_pool(16)
    sequence = fill(pool, TOKENS[:20])
    compress(sequence, 8)
    run([sequence], [TOKENS[20:40]])
    assert pool.open(TOKENS).tokens == 40


def test_bad_compressions_are_refused():
    pool = make_pool(100)
    sequence = fill(pool, TOKENS)
    for ratio in (0.25, 0, math.nan, math.inf, "4", True):
        with pytest.raises((ValueError, TypeError), match="ratio must be"):
            compress(sequence, ratio)
    with pytest.raises(ValueError, match="run a step first"):
        compress(pool.open(TOKENS), 2)
    sequence.close()
    with pytest.raises(ValueError, match="closed"):
        compress(sequence, 2)
