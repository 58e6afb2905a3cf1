"""Models with full attention, windows and recurrent layers."""

import numpy as np
import pytest

from tests.engines.vllm.rig import BLOCK_TOKENS, PAGE_BYTES, prompt
from tests.support import corrupt_block

ONE_BLOCK = {"chunk": {"blocks_per_chunk": 1}}
EARLIER = {"chunk": {"blocks_per_chunk": None, "block_size": 256}}
# vLLM enlarges a hybrid's blocks until they hold a state, to a size that rarely divides 256.
HYBRID = {"recurrent": True, "block_tokens": 80}


def tokens(count, seed=1):
    return np.random.default_rng(seed).integers(1, 1000, count).tolist()


def cached_tokens(engine, prompt):
    request = engine.add(prompt)
    engine.settle()
    assert request.num_output_tokens == 1
    return engine.cached_tokens[request.request_id]


def after_restart(start, prompt, **arguments):
    with start(**arguments) as engine:
        return cached_tokens(engine, prompt)


@pytest.mark.parametrize("step_tokens", [8192, 200])
@pytest.mark.parametrize(
    ("kind", "blocks_read"),
    [
        ({}, 55),
        ({"window": 64}, 55 + 4),
        (HYBRID, 11 + 1),
        (HYBRID | {"window": 160}, 11 + 2 + 1),
    ],
    ids=["full", "windowed", "hybrid", "windowed hybrid"],
)
def test_next_turn_hits_after_a_restart(start, kind, blocks_read, step_tokens):
    arguments = ONE_BLOCK | kind | {"step_tokens": step_tokens}
    assert after_restart(start, tokens(890), **arguments) == 0
    with start(**arguments) as engine:
        assert cached_tokens(engine, tokens(1290)) == 880
        page_bytes = PAGE_BYTES // BLOCK_TOKENS * kind.get("block_tokens", BLOCK_TOKENS)
        assert engine.store.stats().read_bytes == blocks_read * page_bytes
    assert after_restart(start, tokens(1290), **arguments) == 1280


def test_third_user_of_a_hybrids_system_prompt_hits(start):
    chats = [tokens(500) + tokens(300, seed) for seed in (2, 3, 4)]
    with start(**ONE_BLOCK, **HYBRID) as engine:
        assert [cached_tokens(engine, chat) for chat in chats[:2]] == [0, 0]
    assert after_restart(start, chats[2], **ONE_BLOCK, **HYBRID) == 480


def test_damaged_state_falls_back_to_an_earlier_one(start, path):
    arguments = ONE_BLOCK | HYBRID
    with start(**arguments) as engine:
        for length in (410, 890):
            cached_tokens(engine, tokens(length))
        state = engine.state(tokens(880))
    corrupt_block(path, state.tobytes(), at=100)
    assert [after_restart(start, tokens(890), **arguments) for _ in range(2)] == [400, 880]


def test_hybrid_with_larger_chunks_is_warned_that_it_misses(start, caplog):
    after_restart(start, tokens(890), **ONE_BLOCK, **HYBRID)
    after_restart(start, tokens(890))
    assert "recurrent layers" not in caplog.text
    arguments = {"chunk": {"blocks_per_chunk": 4}, **HYBRID}
    assert [after_restart(start, tokens(890), **arguments) for _ in range(2)] == [0, 0]
    assert 'set "blocks_per_chunk": 1' in caplog.text


@pytest.mark.parametrize("kind", [{}, {"window": 256}], ids=["full", "windowed"])
def test_chunks_hit_as_long_as_their_size_stays(start, kind):
    assert after_restart(start, prompt(1, 3), **EARLIER, **kind) == 0
    assert after_restart(start, prompt(1, 3), **ONE_BLOCK, **kind) == 0
    assert after_restart(start, prompt(1, 3), chunk={"blocks_per_chunk": 16}, **kind) == 768
    assert after_restart(start, prompt(1, 3), **EARLIER, **kind) == 768


@pytest.mark.parametrize(
    ("kind", "tier", "hit"),
    [({}, {}, 768), ({"window": 64}, {}, 768), (HYBRID, {}, 880), ({}, {"capacity": "1MiB"}, 128)],
    ids=["full", "windowed", "hybrid", "small store"],
)
def test_connector_picks_a_chunk_size_that_hits(start, kind, tier, hit):
    prompt = tokens(200 if tier else 890)
    assert [after_restart(start, prompt, chunk={}, tier=tier, **kind) for _ in range(2)] == [0, hit]
