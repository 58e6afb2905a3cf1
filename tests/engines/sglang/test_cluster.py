import functools

import pytest

from kvflash.adapters import ray
from tests.engines.sglang import pools
from tests.support import eventually, key


@pytest.fixture
def cluster(path):
    ray.start(path, "16MiB", name="sglang")
    yield {"cluster": "sglang", "path": None, "capacity": None, "shared": None}
    ray.stop("sglang")


def test_cluster_keeps_one_copy_of_mla_kv_and_each_ranks_state_for_all_replicas(cluster, start):
    def replica(number):
        model = functools.partial(pools.mamba, attention=pools.mla)
        flags = ("--tp-size", "2", "--dp-size", "2")
        both = [start(*flags, options=cluster, model=model, rank=n, replica=number) for n in (0, 1)]
        both[1].seeds["kv"] = both[0].seed
        return both

    writers, readers = replica(0), replica(1)
    prompt = writers[0].prompt(4)
    assert [rank.write(prompt) for rank in writers] == [4, 4]
    assert [rank.read(prompt) for rank in readers] == [4, 4]
    with ray.connect_sync("sglang") as client:
        assert len(client) == 4 + 2
        client.put([key(0)], [b"of another program"])
        for rank in writers:
            assert rank.controller.clear_storage_backend()
        eventually(lambda: len(client) == 1)
        assert key(0) in client
    assert [rank.read(prompt) for rank in readers] == [0, 0]
