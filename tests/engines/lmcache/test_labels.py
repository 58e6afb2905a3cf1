"""Whose objects are whose, what is stored of their salts, and an earlier release's names."""

import dataclasses

import kvflash
from kvflash.adapters.backend import Scope
from kvflash.adapters.lmcache import names
from tests.engines.lmcache.server import LAYOUT, NEEDS_0_5_7, OBJECT_BYTES, chain, payload
from tests.engines.released import put_as_released
from tests.support import eventually

SALT = "a secret of acme"


def of_tenant(tenant, keys):
    return [dataclasses.replace(key, extra_attributes={"lmcache.tenant": tenant}) for key in keys]


def holds_salt(path):
    return any(SALT.encode() in file.read_bytes() for file in path.iterdir())


@NEEDS_0_5_7
def test_each_object_of_a_task_has_its_own_tenant_and_a_bad_one_is_not_stored(start, caplog):
    acme, plain = of_tenant("acme", chain("a", 3, salt=SALT)), chain("b", 2)
    server = start(labels={"team": "search"})
    assert not server.store(acme + of_tenant(["x"], chain("c", 4)) + plain)
    assert "'tenant' must be text" in caplog.text
    store = server.adapter._backend.store
    common = {"engine": "lmcache", "model": "org/model", "team": "search"}
    usage = {each.blocks: each.labels for each in store.usage()}
    assert usage == {3: {**common, "tenant": "acme"}, 2: common}
    assert store.purge({"tenant": "acme"}).blocks == 3
    eventually(lambda: set(server.listener.sizes) == set(plain))
    assert server.manager.get_usage_bytes_by_cache_salt() == {"": 2 * OBJECT_BYTES}
    assert (server.fetch(acme), len(server.fetch(plain))) == ([], 2)


def test_salt_is_not_stored_so_its_objects_are_announced_once_a_request_shows_it(start, path):
    plain, salted = chain("a", 2), chain("b", 3, salt=SALT)
    assert start().store(plain + salted)
    server = start()
    assert not holds_salt(path)
    assert (set(server.listener.sizes), server.used_bytes()) == (set(plain), 5 * OBJECT_BYTES)
    assert len(server.adapter.list_l2_keys().entries) == 2
    assert server.fetch(chain("another prompt", 1, salt=SALT)) == []
    assert server.manager.get_usage_bytes_by_cache_salt()[SALT] == 3 * OBJECT_BYTES
    assert len(server.adapter.list_l2_keys().entries) == 5
    eventually(lambda: set(server.listener.sizes) == set(plain + salted))


def test_models_with_very_long_names_are_stored_and_told_apart(start):
    chains = [chain("a", 1, model=f"/{n}/" + "é" * n + "/model") for n in (300, 2000)]
    server = start()
    for keys in chains:
        assert server.store(keys) and server.fetch(keys) == [payload(keys[0])]
    models = {each.labels["model"] for each in server.adapter._backend.store.usage()}
    assert len(models) == 2 and all(model.endswith("éé/model") for model in models)


def test_released_catalog_names_its_objects_until_they_are_erased_with_it(start, path):
    keys, tag = chain("a", 3, salt=SALT), names._layout(*LAYOUT.shapes, *LAYOUT.dtypes)
    with kvflash.open_sync(path, "32MiB") as store:
        objects = {names.name_of(key, tag): payload(key) for key in keys}
        put_as_released(store, Scope("lmcache", ""), objects)
    server = start()
    assert server.listener.sizes == dict.fromkeys(keys, OBJECT_BYTES)
    assert server.manager.get_usage_bytes_by_cache_salt() == {SALT: 3 * OBJECT_BYTES}
    assert server.fetch(keys) == list(objects.values()) and holds_salt(path)
    server.adapter._backend.store.purge({"engine": None}, erase=True)
    eventually(lambda: (server.listener.sizes, server.used_bytes()) == ({}, 0))
    assert not holds_salt(path)
