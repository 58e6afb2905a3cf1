"""The back end when the drive is behind: which hits it offers, and which pages it drops."""

import pytest
from sglang.srt.mem_cache.base_prefix_cache import CacheRequestHandle

from tests.engines.pacing import Fixed, Gate
from tests.engines.sglang import pools
from tests.engines.sglang.scheduler import PATIENCE_S
from tests.support import eventually, run_python


def set_speeds(rank, load_s, waiting_pages=0):
    """The GPU computes a page in 1. Each time is so long that the test's own does not count."""
    pace = rank.storage.kvflash_pace
    pace.loads.cost, pace.gpu_cost = Fixed(3600 * load_s), Fixed(3600 / rank.page)
    pace._waiting_tokens = waiting_pages * rank.page


@pytest.mark.parametrize(
    "model, load_s, waiting_pages, loaded",
    [(pools.mha, 0.9, 0, 8), (pools.mha, 1.1, 0, 0), (pools.mha, 2, 6, 3), (pools.mamba, 2, 6, 0)],
)
def test_only_what_arrives_in_time_is_loaded(start, model, load_s, waiting_pages, loaded):
    rank = start(model=model)
    assert rank.write(prompt := rank.prompt(8)) == 8
    set_speeds(rank, load_s, waiting_pages)
    assert rank.read(prompt) == loaded


def test_hit_is_not_loaded_while_the_prompts_before_it_would_evict_it(start):
    rank = start()
    rank.write(prompt := rank.prompt(8))
    set_speeds(rank, 0.1)
    pace, host_tokens = rank.storage.kvflash_pace, rank.hosts["kv"].size
    pace._tokens_ahead = {None: host_tokens}
    assert rank.read(prompt) == 0
    pace._tokens_ahead[CacheRequestHandle("request", 0)] = host_tokens // 4
    assert rank.read(prompt) == 8


def test_hit_is_computed_while_the_drive_has_another_to_load(start):
    rank = start()
    rank.write(first := rank.prompt(8))
    rank.write(second := rank.prompt(3, 1))
    set_speeds(rank, 0.9)
    rank.controller.prefetch_hit_queue.put(rank.look_up(first))
    assert rank.storage.batch_exists(rank.hashes(second)) == 0
    rank.controller.prefetch_hit_queue.get()
    assert rank.read(second) == 3


def test_writes_leave_half_of_host_memory_to_loads_and_drop_tails(start, monkeypatch, caplog):
    rank = start()
    half = rank.hosts["kv"].size // rank.page // 2
    rank.write(stored := rank.prompt(4))
    cut, last = rank.prompt(8, 1), rank.prompt(half - 5, 2)
    with Gate(monkeypatch, rank.storage._backend.store, "submit_put") as gate:
        rank.begin_write(rank.prompt(1, 3))
        eventually(gate.reached.is_set)
        for prompt, first_page in [(stored, 0), (cut[: 6 * rank.page], 0), (last, 0), (cut, 6)]:
            rank.begin_write(prompt, first_page)
    acks = [rank.controller.ack_backup_queue.get(timeout=PATIENCE_S) for _ in range(5)]
    rank.group.clear()
    assert [ack.completed_tokens // rank.page for ack in acks] == [1, 4, 0, half - 5, 0]
    assert rank.storage._writer._dropped_blocks == 3 + 2
    assert rank.storage._backend.store.stats().stored_blocks == 4 + 1 + 3 + half - 5
    assert "more slowly than KV arrives" in caplog.text
    assert rank.read(cut) == 3
    assert rank.write(cut, 3) == 5  # That lookup began another request.


def test_sglangs_scheduler_serves_from_flash_and_both_speeds_are_learned(tmp_path):
    source = """
        import hashlib, pathlib, sys
        from benchmarks.served import sglang
        from benchmarks.served.clients import Clients
        from kvflash.bench.serve.scenario import Scenario

        def prompt(name):
            return [hashlib.sha256(f"{name} {i}".encode()).digest() for i in range(400)]

        # The first prompt has left the GPU and host memory when it returns.
        scenario = Scenario([prompt(name) for name in "abcdea"], 4096, 1e8, 1100, clients=1)
        scheduler = sglang.start(scenario, "kvflash/wait_complete", pathlib.Path(sys.argv[1]))
        pace = scheduler.tree_cache.cache_controller.storage_backend.kvflash_pace
        scheduler.serve(clients := Clients(scenario, lambda: None))
        assert clients.result().cached_share > 0
        assert pace.gpu_cost.unit_s and pace.loads.cost.unit_s
    """
    run_python(source, tmp_path)
