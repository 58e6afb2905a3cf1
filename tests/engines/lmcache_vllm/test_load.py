"""Which hits come from flash when the drive is behind the GPU."""

import pytest

from kvflash.core.cost import Cost
from tests.engines.lmcache_vllm.rig import CHUNK_TOKENS
from tests.engines.pacing import Fixed

CHUNK_BYTES = CHUNK_TOKENS * 2 * 32 * 2


def pace_of(site):
    ((_, adapter),) = site.server.manager.l2_adapters()
    return adapter._objects._pace


@pytest.mark.parametrize("load_s, other_chunks, loaded", [(0.9, 0, 4), (1.1, 0, 0), (2, 4, 2)])
def test_only_what_arrives_in_time_is_loaded(site, load_s, other_chunks, loaded):
    site.start().serve(4)
    site.server.wait_for_flash()
    site.server.manager.clear()
    engine = site.start()
    pace_of(site).loads.cost = Fixed(3600 * load_s / CHUNK_BYTES)
    engine.scheduler.connector._gpu.cost = Fixed(3600 / CHUNK_TOKENS)
    hit, _ = engine.add(4), engine.add(other_chunks, seed=2)
    assert engine.finish(hit) == loaded
    site.server.wait_for_flash()
    stats = site.server.manager.l2_adapters()[0][1]._backend.store.stats()
    assert (stats.read_bytes, stats.pinned_bytes) == (loaded * CHUNK_BYTES, 0)
    assert stats.stored_blocks == 4 + other_chunks


def test_both_speeds_are_learned_from_the_engines_own_work(site):
    site.start().serve(2)
    engine = site.restart(step_tokens=CHUNK_TOKENS)
    engine.scheduler.connector._gpu.cost = Cost()
    assert pace_of(site).loads.times_s() is None
    assert engine.serve(6) == 2
    assert engine.scheduler.connector._gpu.cost.unit_s > 0 and pace_of(site).loads.times_s()[0] > 0
