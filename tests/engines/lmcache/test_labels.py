"""Whose objects are whose, and what is stored of their salts."""

import dataclasses

from kvflash.adapters.lmcache import names
from kvflash.adapters.lmcache.keys import Key
from kvflash.cli.main import main
from tests.engines.lmcache.server import NEEDS_0_5_7, OBJECT_BYTES, chain, payload
from tests.support import eventually

SALT = "a secret of acme"


def of_tenant(tenant, keys):
    return [dataclasses.replace(key, extra_attributes={"lmcache.tenant": tenant}) for key in keys]


def holds_salt(path):
    """The store splits a name in two, within the salt's last few bytes."""
    return any(SALT[:-3].encode() in file.read_bytes() for file in path.iterdir())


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


def test_salt_is_in_no_label_or_report_and_is_erased_with_its_objects(start, path, capsys):
    plain, salted = chain("a", 2), chain("b", 3, salt=SALT, model="org/other")
    assert start().store(plain + salted)
    server = start()
    assert set(server.listener.sizes) == set(plain + salted)
    assert len(server.adapter.list_l2_keys().entries) == 5
    assert main(["stat", str(path), "--json"]) == 0
    store = server.adapter._backend.store
    assert SALT not in f"{capsys.readouterr()} {store.usage()} {server.adapter.report_status()}"
    assert holds_salt(path)
    assert store.purge({"model": "org/other"}, erase=True).blocks == 3
    assert not holds_salt(path) and len(server.fetch(plain)) == 2


def test_objects_of_one_model_and_salt_differ_only_in_the_end_of_their_records():
    keys = [
        Key(bytes([i]) * 32, "org/model", rank, 0, SALT) for rank in (0, 1 << 24) for i in (1, 2)
    ]
    records = [names.record_of(names.name_of(key, bytes(9))) for key in keys]
    assert list(map(names.key_of, records)) == keys
    assert len({record[:-43] for record in records}) == 1


def test_models_with_very_long_names_are_stored_and_told_apart(start):
    chains = [chain("a", 1, model=f"/{n}/" + "é" * n + "/model") for n in (300, 2000)]
    server = start()
    for keys in chains:
        assert server.store(keys) and server.fetch(keys) == [payload(keys[0])]
    models = {each.labels["model"] for each in server.adapter._backend.store.usage()}
    assert len(models) == 2 and all(model.endswith("éé/model") for model in models)
