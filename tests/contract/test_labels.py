"""Counting, limiting, keeping and purging blocks by their labels."""

import pytest

import kvflash
from tests.contract.implementations import CAPACITY, DUPLICATE, STORED
from tests.contract.test_eviction import add_fillers
from tests.support import KIB, MIB, block, blocks, eventually, key, keys

ACME, ZEN = {"tenant": "acme", "model": "m"}, {"tenant": "zen", "model": "m"}


def usage(store):
    rows = store.usage()
    return {tuple(sorted(row.labels.values())): (row.blocks, row.stored_bytes) for row in rows}


def present(store, *bounds):
    return [n for n, size in zip(range(*bounds), store.sizes(keys(*bounds)), strict=True) if size]


def test_each_kind_of_put_labels_its_new_blocks_and_the_first_write_wins(store):
    store.put(keys(2), [b"a"] * 2, labels=ACME)
    assert store.put(keys(3), [block(key(0), MIB)] * 3, labels=ZEN) == [
        DUPLICATE,
        DUPLICATE,
        STORED,
    ]
    store.put_nowait([key(3)], [b"abc"], labels={"model": "m", "tenant": "acme"})
    store.submit_put(keys(5), [None, b"abcd"], 3, labels={"tenant": ""}).result()
    store.put([key(5)], [b"ab"], labels={})
    store.flush()
    assert usage(store) == {
        ("acme", "m"): (3, 5),
        ("m", "zen"): (1, MIB),
        ("",): (1, 4),
        (): (1, 2),
    }
    store.delete(keys(2, 6))
    assert usage(store) == {("acme", "m"): (2, 2)}


@pytest.mark.parametrize("text", ["ü\n\x1b[2J\0\"'", "\ud800", "a=b,c", "x" * 512])
def test_any_text_is_a_value(store, text):
    store.put([key(0)], [b"a"], labels={"tenant": text})
    assert [row.labels for row in store.usage()] == [{"tenant": text}]
    assert store.purge({"tenant": text[:-1]}).blocks == 0
    assert store.purge({"tenant": text}).blocks == 1


@pytest.mark.parametrize(
    ("labels", "error", "cause"),
    [
        ("tenant=acme", TypeError, "mapping"),
        ({"tenant": 7}, TypeError, "'tenant' must be text"),
        ({"tenant": None}, TypeError, "'tenant' must be text"),
        ({b"tenant": "a"}, TypeError, "name must be text"),
        ({"": "a"}, ValueError, "empty"),
        ({"n" * 65: "a"}, ValueError, "may have 64"),
        ({"tenant": "é" * 257}, ValueError, "514 bytes .* may have 512"),
        (dict.fromkeys("abcdefghijklmnopq", ""), ValueError, "17 labels"),
        (dict.fromkeys("abcd", "x" * 500), ValueError, "may have 2000"),
    ],
)
def test_bad_labels_are_refused_and_nothing_is_stored(store, labels, error, cause):
    for put in (store.put, store.put_nowait, store.submit_put):
        with pytest.raises(error, match=cause):
            put([key(0)], [b"a"], labels=labels)
    assert len(store) == 0


def test_bad_arguments_of_the_other_calls_are_refused(store):
    store.put([key(0)], [b"a"], labels=ACME)
    for call, error in [
        (lambda: store.purge({}), ValueError),
        (lambda: store.purge(None), TypeError),
        (lambda: store.purge(ACME, erase="no"), TypeError),
        (lambda: store.set_quota({}, 0), ValueError),
        (lambda: store.set_quota(ACME, -1), ValueError),
        (lambda: store.keep([key(0)], -1), ValueError),
        (lambda: store.keep([key(0)], float("nan")), ValueError),
        (lambda: store.submit_put([key(1)], [b"a"], names=[]), ValueError),
        (lambda: store.submit_put([key(1)], [b"a"], names=["text"]), TypeError),
        (lambda: store.submit_put([key(1)], [b"a"], names=[bytes(1025)]), ValueError),
    ]:
        with pytest.raises(error):
            call()
    assert (len(store), store.quotas()) == (1, [])


@pytest.mark.parametrize("erase", [False, True])
def test_purge_takes_the_selected_blocks_pinned_kept_and_staged_alike(store, erase):
    store.put(keys(3), blocks(keys(3), MIB), labels=ACME)
    store.put(keys(3, 5), blocks(keys(3, 5), MIB), labels=ZEN)
    store.put([key(5)], [b"a"], labels={"model": "m"})
    store.put([key(6)], [b"a"])
    store.keep([key(1)], 3600)
    with store.pin([key(0)]):
        store.put_nowait([key(7)], [b"a"], labels=ACME)
        assert store.purge({"tenant": "acme"}, erase=erase) == kvflash.PurgeResult(4, [])
    assert store.get(keys(8)) == [None] * 3 + blocks(keys(3, 5), MIB) + [b"a", b"a", None]
    assert store.purge({"tenant": "zen", "model": "other"}).blocks == 0
    assert store.purge({"tenant": None, "model": "m"}).blocks == 1
    assert store.purge({"model": None}).blocks == 1
    assert store.put([key(1)], [b"again"], labels=ACME) == [STORED]
    store.flush()
    assert (present(store, 8), store.stats().pinned_bytes) == ([1, 3, 4], 0)


def test_blocks_past_their_quota_make_room_for_each_other_coldest_first(store):
    store.put([key("other")], [block(key(0), MIB)], labels=ZEN)
    store.set_quota({"tenant": "acme"}, "256KiB")
    for number in range(4):
        store.put([key(number)], [block(key(0), 64 * KIB)], labels={**ACME, "model": str(number)})
    store.get([key(0)])
    for number in (4, 5):
        assert store.put([key(number)], [block(key(0), 64 * KIB)], labels=ACME) == [STORED]
    assert (present(store, 6), key("other") in store) == ([0, 3, 4, 5], True)
    assert store.quotas() == [kvflash.Quota({"tenant": "acme"}, 256 * KIB, 256 * KIB)]
    store.set_quota({"tenant": "acme"}, "128KiB")
    assert present(store, 6) == [4, 5]
    store.set_quota({"tenant": "acme"}, None)
    store.put(keys(6, 9), [block(key(0), MIB)] * 3, labels=ACME)
    assert (present(store, 9), store.quotas()) == ([4, 5, 6, 7, 8], [])


def test_chain_that_is_longer_than_its_quota_keeps_its_head(store):
    store.set_quota(ACME, 3 * MIB)
    store.put(keys(2), [block(key(0), MIB)] * 2, labels=ACME)
    statuses = store.put(keys(5), [block(key(0), MIB)] * 3, 2, labels=ACME)
    assert [status.value for status in statuses] == ["stored", "dropped", "dropped"]
    assert store.match(keys(5)) == 3


def test_kept_blocks_stay_through_a_quota_and_a_full_store_until_their_time_ends(store):
    store.put(keys(3), [block(key(0), MIB)] * 3, labels=ACME)
    store.keep(keys(2), "1h")
    store.set_quota(ACME, MIB)
    assert store.put([key(3)], [b"a"], labels=ACME)[0].value == "dropped"
    store.set_quota(ACME, None)
    store.keep([key(1)], 0)
    add_fillers(store)
    assert present(store, 4) == [0]
    store.keep([key(0)], 0.05)
    eventually(lambda: store.stats().pinned_bytes == 0)


def test_kept_blocks_that_fill_the_store_leave_no_room_for_more(store):
    count = CAPACITY // (4 * MIB) + 2
    store.keep(keys(count), 3600)
    statuses = [store.put([key(n)], [block(key(0), 4 * MIB)])[0].value for n in range(count)]
    stored = statuses.count("stored")
    assert statuses == ["stored"] * stored + ["dropped"] * (count - stored)
    assert count / 2 < stored < CAPACITY / (4 * MIB)
    assert store.match(keys(count)) == stored


async def test_async_store_has_the_same_calls(async_store):
    await async_store.put(keys(3), [b"a"] * 3, labels=ACME)
    await async_store.keep(keys(1), 60)
    await async_store.set_quota(ACME, 4096)
    assert async_store.usage() == [kvflash.LabelUsage(ACME, 1, 1)]
    assert (await async_store.purge(ACME, erase=True)).blocks == 1
