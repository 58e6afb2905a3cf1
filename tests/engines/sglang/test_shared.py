"""Ranks and servers that share one store."""

import contextlib
import functools

import pytest

import kvflash
from tests.engines.processes import EngineProcess, stopped_server
from tests.engines.sglang import pools
from tests.engines.sglang.scheduler import Scheduler
from tests.support import MIB, eventually, key

SHARED = {"shared": None}  # The default.


@pytest.fixture
def spawn(path):
    """With the documented options, which share the store."""
    with contextlib.ExitStack() as running:

        def spawn(*flags, **keywords):
            options = {"path": str(path), "capacity": "16MiB"}
            return running.enter_context(EngineProcess(Scheduler, flags, options, **keywords))

        yield spawn


def write(rank, kv_seed=None):
    rank.seeds["kv"] = kv_seed or rank.seed
    return rank.write(rank.prompt(4))


def read(rank, kv_seed=None):
    rank.seeds["kv"] = kv_seed or rank.seed
    return rank.read(rank.prompt(4))


def stats(path):
    with kvflash.open_sync(path, shared=True) as store:
        return store.stats()


def test_replicas_in_other_processes_hit_on_the_pages_of_the_same_rank(spawn, path):
    flags = ("--tp-size", "2", "--dp-size", "2")
    first, second = ([spawn(*flags, rank=n, replica=r) for n in (0, 1)] for r in (0, 1))
    assert first[0].run(write) == 4
    assert [rank.run(read) for rank in second] == [4, 0]
    assert first[1].run(write) == 4
    assert [rank.run(read) for rank in second] == [4, 4]
    assert (stats(path).blocks, stats(path).capacity_bytes) == (8, 16 * MIB)
    assert not any(each.is_dir() for each in path.iterdir())


def test_mla_is_stored_once_for_all_ranks_and_sizes_and_state_for_each_rank(spawn, start, path):
    model = functools.partial(pools.mamba, attention=pools.mla)
    ranks = [spawn("--tp-size", "2", model=model, rank=n) for n in (0, 1)]
    assert [rank.run(write, "mla") for rank in ranks] == [4, 4]
    assert [rank.run(read, "mla") for rank in ranks] == [4, 4]
    assert stats(path).blocks == 4 + 2
    assert read(start("--tp-size", "4", options=SHARED, model=pools.mla, rank=3), "mla") == 4


def test_host_without_the_first_rank_stores_mla_once_too(start, path):
    flags = ("--tp-size", "4", "--nnodes", "2", "--node-rank", "1")
    ranks = [start(*flags, options=SHARED, model=pools.mla, rank=n) for n in (2, 3)]
    assert [write(rank, "mla") for rank in ranks] == [read(rank, "mla") for rank in ranks] == [4, 4]
    assert stats(path).blocks == 4


def test_mla_ranks_whose_weights_are_not_established_each_hit_their_own_pages(start):
    flags = ("--tp-size", "2", "--load-format", "remote_instance")
    for _ in range(2):
        ranks = [start(*flags, options=SHARED, model=pools.mla, rank=n) for n in (0, 1)]
        assert [read(rank) for rank in ranks] == [0, 0]
        for rank in ranks:
            write(rank)
        assert [read(rank) for rank in ranks] == [4, 4]


def test_folders_of_ranks_are_named(start, path):
    start("--tp-size", "2", options={"path": str(path / "rank-0-of-2")}).stop()
    with pytest.raises(kvflash.NotAStoreError, match=r"^kvflash: /.*remove .*/rank-0-of-2"):
        start("--tp-size", "2", options=SHARED)


def test_clear_removes_only_the_servers_own_pages(start, path):
    other, rank = start(options={**SHARED, "namespace": "other"}), start(options=SHARED)
    assert write(other) == write(rank) == 4
    with kvflash.open_sync(path, shared=True) as store:
        store.put([key(0)], [b"of another program"])
        assert rank.controller.clear_storage_backend()
        eventually(lambda: len(store) == 4 + 1)
    assert (read(rank), read(other)) == (0, 4)


def test_clear_does_not_wait_for_a_stopped_server_and_ends_when_it_is_back(start, path):
    write(rank := start(options={**SHARED, "deadline_s": 600}))
    with stopped_server(path):
        rank.storage.clear()
        assert read(rank) == 0
    eventually(lambda: stats(path).blocks == 0)
    eventually(lambda: write(rank) == read(rank) == 4)
