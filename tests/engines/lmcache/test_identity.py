"""Which objects outlive their server: those with an identity, and those that are vouched for."""

import hashlib

import pytest
from lmcache.v1.distributed.api import ObjectKey

import kvflash
from kvflash.adapters.backend import Scope
from kvflash.adapters.lmcache import names, salts
from kvflash.adapters.lmcache.keys import Key
from tests.engines.lmcache.server import LAYOUT, OBJECT_BYTES, chain, payload
from tests.support import MIB, eventually

TAG = names._layout(*LAYOUT.shapes, *LAYOUT.dtypes)


def identified(weights, client="", adapter=None, is_multi_server=False):
    return chain(
        "a", 2, salt=salts.make(salts.engine_part(weights, is_multi_server), adapter, client)
    )


def hits(server, keys):
    found = server.fetch(keys)
    assert found == list(map(payload, keys[: len(found)]))
    return len(found)


def test_objects_without_an_identity_hit_only_in_their_own_run(start, caplog):
    plain, salted, known = chain("a", 2), chain("a", 2, salt="acme"), identified("v1")
    server = start(namespace="")
    assert server.store(known) and "no restart" not in caplog.text
    assert server.store(plain + salted)
    assert [hits(server, keys) for keys in (plain, salted, known)] == [2, 2, 2]
    (line,) = (line for line in caplog.messages if "no restart" in line)
    assert '"kv_connector_module_path"' in line and '"namespace"' in line
    server = start(namespace="")
    assert [hits(server, keys) for keys in (plain, salted, known)] == [0, 0, 2]
    by_salt = server.manager.get_usage_bytes_by_cache_salt()
    assert by_salt == {"": 4 * OBJECT_BYTES, "acme": 2 * OBJECT_BYTES}
    server.adapter.delete(
        [each.key.to_object_key() for each in server.adapter.list_l2_keys().entries]
    )
    assert (server.used_bytes(), server.listener.sizes) == (0, {})


def test_servers_of_a_store_share_only_objects_that_are_the_same_on_both(start, caplog):
    rows = [chain("a", 2), identified("v1", is_multi_server=True), identified("v1")]
    first = start(namespace="", shared=True)
    assert all(map(first.store, rows))
    assert [hits(first, keys) for keys in rows] == [2, 2, 2]
    second = start(namespace="", shared=True)
    assert [hits(second, keys) for keys in rows] == [0, 0, 2]
    assert "lmcache.mp.server_urls" in caplog.text


def test_part_of_an_engines_ranks_survives_a_restart_in_a_store_of_its_own(start):
    assert start(namespace="").store(keys := identified("v1", is_multi_server=True))
    assert hits(start(namespace=""), keys) == 2


@pytest.mark.parametrize("namespace", ["", "v1"])
def test_objects_from_before_keys_had_an_identity_neither_hit_nor_count(start, path, namespace):
    keys, scope = chain("a", 2), Scope("lmcache", namespace)
    old = [names.name_of(Key(key.chunk_hash, key.model_name, 0, 0, ""), TAG) for key in keys]
    with kvflash.open_sync(path, "32MiB") as store:
        records = scope.stored_names(map(names.record_of, old))
        store.submit_put(scope.keys(old), list(map(payload, keys)), 0, None, records).result()
    server = start(namespace=namespace)
    assert (hits(server, keys), server.used_bytes()) == (0, 0)


def test_quota_of_a_clients_salt_covers_all_its_identities_after_a_restart(start):
    kept = [identified("v1", "paying"), identified("v2", "paying"), identified("v2", "paying", "x")]
    barred = identified("v1", "other")
    assert all(map(start(namespace="").store, [*kept, barred]))
    server = start({"eviction": {"eviction_policy": "IsolatedLRU"}}, namespace="")
    server.manager.quota_manager.set_quota("paying", 16 * MIB)
    by_salt = server.manager.get_usage_bytes_by_cache_salt
    eventually(lambda: by_salt() == {"paying": 6 * OBJECT_BYTES})
    assert [hits(server, keys) for keys in [*kept, barred]] == [2, 2, 2, 0]
    listed = {each.key.to_object_key() for each in server.adapter.list_l2_keys("org/model").entries}
    assert len(listed) == 6 and listed == set(server.listener.sizes) == set(
        server.listener.accessed
    )


def test_any_client_salt_gives_a_valid_salt_of_its_own():
    long = "x" * 72
    clients = ["", "a", "a/b", "a@b", "a\\b", "a\0", "a\n", "\ud800", "é" * 71, long, long * 99]
    clients += [hashlib.sha256(long.encode()).hexdigest(), identified("v1")[0].cache_salt]
    made = [identified("v1", client)[0].cache_salt for client in clients]  # LMCache checks them.
    assert len({salts.parse(salt)[0] for salt in made}) == len(clients)
    assert all(salt.encode() for salt in made)
    assert [salts.parse(made[i])[2] for i in (0, 1, 8, 9)] == ["", "a", "é" * 71, clients[-2]]


@pytest.mark.parametrize(
    ("salt", "fixed"),
    [
        ("salt", "7d7246957cee65e78881b6ddd4643909a93e7033f625ad40dd015e8ae779a069"),
        (
            salts.make(salts.engine_part("weights"), "adapter", "salt"),
            "7760b22f62e11a2c167e1d04a7845c037c66ffa10e914e418fb4dd8f7b85f958",
        ),
    ],
)
def test_key_derivation_is_fixed(start, path, salt, fixed):
    key = ObjectKey(b"\x01\x02\x03", "org/model", 0x02010201, 1, salt)
    server = start(namespace="v2")
    server.store([key])
    server.close()
    with kvflash.open_sync(path) as store:
        assert store.get([bytes.fromhex(fixed)]) == [payload(key)]
