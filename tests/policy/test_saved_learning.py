"""What the adaptive policy has learned outlives a close and a kill, and costs users nothing."""

import copy
import pickle
import struct
import zlib

import pytest

import kvflash
from kvflash import _native
from kvflash.policy.adaptive import AdaptivePolicy
from kvflash.volume import learning
from kvflash.volume.survey import describe_store, survey_locked
from tests.policy.test_adaptive import chat, hits
from tests.support import corrupt_block, eventually, key, keys, run_python

UNLEARNED = _native.Adaptive().save()


def teach(store, count=120):
    for number in range(count):
        store.put([key(-1), key(number % 40)], [b"head", b"tail"])


def learned(paths, **options):
    """What a policy knows when the store has just been opened with it."""
    policy = AdaptivePolicy()
    with kvflash.open_sync(paths, policy=policy, **options):
        return policy.native.save()


def taught(paths, capacity="16MiB"):
    policy = AdaptivePolicy()
    with kvflash.open_sync(paths, capacity, policy=policy) as store:
        teach(store)
    assert policy.native.save() != UNLEARNED
    return policy.native.save()


def hidden_count(*paths):
    with survey_locked(paths, writable=False) as found:
        found.check_payload(lambda _: None)
        assert found.findings == []
        return len(found.index.internal_records())


def test_loaded_policy_hits_more_than_one_that_starts_afresh():
    teacher, pupil = AdaptivePolicy(), AdaptivePolicy()
    hits(teacher, chat())
    assert pupil.native.load(teacher.native.save())
    assert hits(pupil, chat(200)) > 1.2 * hits(AdaptivePolicy(), chat(200))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_policy_can_be_sent_to_a_clusters_nodes_with_what_it_has_learned(path, clone):
    policy = AdaptivePolicy()
    assert policy.native.load(state := taught(path))
    twin = clone(policy)
    assert twin.native.save() == state
    assert hits(twin, chat(200)) == hits(policy, chat(200))


@pytest.mark.parametrize("number", [-1.0, float("nan"), float("inf"), 1e30, None])
def test_impossible_state_is_refused(number):
    policy = _native.Adaptive()
    assert not policy.load(UNLEARNED[:-4] + (b"" if number is None else struct.pack("<f", number)))
    assert policy.save() == UNLEARNED


@pytest.mark.parametrize("reuses, waited", [(9e19, 0), (0, 9e19), (9e19, 9e19), (1e-44, 1e-44)])
def test_extreme_state_still_evicts(reuses, waited):
    policy = AdaptivePolicy()
    assert policy.native.load(struct.pack("<84f", *[reuses] * 42, *[waited] * 42) * 200)
    hits(policy, chat(200))
    assert policy.native.held_count == len(set(policy.native.victims(1000))) == 400


def test_it_survives_a_close_and_is_not_counted(path):
    state = taught(path)
    assert learned(path) == state
    with kvflash.open_sync(path, policy="adaptive") as store:
        stats, (usage,) = store.stats(), store.usage()
        assert len(store) == usage.blocks == 41
        assert usage.stored_bytes == 4 * 41
        assert stats.flash_hits == stats.misses == stats.written_bytes == 0
        teach(store)
    assert describe_store([path])["blocks"] == 41
    assert hidden_count(path) == 1
    assert learned(path) not in (state, UNLEARNED)


def test_it_survives_another_policy_a_purge_compaction_and_resizing(path):
    state = taught(path)
    with kvflash.open_sync(path, policy="lru") as store:
        store.purge({"tenant": None}, erase=True)
        for first in range(0, 512, 16):
            store.put(keys(first, first + 16), [bytes(65536)] * 16)
    assert learned(path, capacity="8MiB", resize=True) == state


def test_it_survives_a_kill(path):
    script = """
        from kvflash.volume import learning
        from tests.policy.test_saved_learning import teach
        learning.SAVE_INTERVAL_S = 0
        store = kvflash.open_sync(sys.argv[1], "16MiB", policy="adaptive")
        teach(store)
        eventually(lambda: store._core.transport._learning._saved.get(learning._SELECTOR))
        os.kill(os.getpid(), 9)
    """
    run_python(script, path, returncode=-9)
    assert learned(path) != UNLEARNED


def test_it_is_saved_again_only_once_there_is_more(path, monkeypatch):
    monkeypatch.setattr(learning, "SAVE_INTERVAL_S", 0)
    with kvflash.open_sync(path, "16MiB", policy="adaptive") as store:
        teach(store)
        eventually(lambda: store._core.transport._learning._saved.get(learning._SELECTOR) == 2)
        records = store._core.transport.index.internal_records()
    with survey_locked([path], writable=False) as found:
        assert found.index.internal_records() == records


def test_shared_store_saves_it(path):
    with kvflash.open_sync(path, "16MiB", policy="adaptive", shared=True) as store:
        teach(store)
    eventually(lambda: describe_store([path])["drives"][0]["clean"], 60)
    assert learned(path) != UNLEARNED


def test_damaged_copy_gives_way_to_another_drives_and_then_to_learning_again(tmp_path, caplog):
    paths = [tmp_path / "a", tmp_path / "b"]
    state = taught(paths, "32MiB")
    assert hidden_count(*paths) == 2
    corrupt_block(paths[0], zlib.compress(state, 1))
    assert learned(paths) == state
    corrupt_block(paths[1], zlib.compress(state, 1))
    assert learned(paths) == UNLEARNED
    assert "learns again" in caplog.text
    state = taught(paths, "32MiB")
    assert learned(paths) == state


def test_state_of_another_layout_is_replaced(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(learning, "_VERSION", 2)
        taught(path)
    assert learned(path) == UNLEARNED
    taught(path)
    assert hidden_count(path) == 1


def test_store_full_of_kept_blocks_closes_and_loses_none(path):
    with kvflash.open_sync(path, "4MiB", policy="adaptive") as store:
        teach(store)
        store.keep(keys(100, 400), 3600)
        for each in keys(100, 400):
            store.put([each], [bytes(16384)])
        store.flush()
        kept = [each for each in keys(100, 400) if each in store]
    with kvflash.open_sync(path) as store:
        assert store.match(kept) == len(kept) > 100
