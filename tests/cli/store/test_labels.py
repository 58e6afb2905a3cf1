"""Labels in `kvflash stat`, `purge` and `quota`, and in Prometheus."""

import json
import shutil

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

import kvflash
from kvflash.adapters.prometheus import Exporter
from kvflash.cli.main import main
from tests.support import KIB, block, eventually, key, keys, log_file

AWKWARD = 'a\x1b[2J\n"b", model=m\ud800'


def fill(paths):
    with kvflash.open_sync(paths, "16MiB") as store:
        for number, tenant in enumerate(["acme"] * 4 + [AWKWARD] * 2):
            store.put([key(number)], [block(key(number), 8 * KIB)], labels={"tenant": tenant})
        store.put([key(6)], [b"a"])


@pytest.fixture
def run(capsys):
    def command(*arguments, status=0):
        try:
            assert main(list(map(str, arguments))) == status
        except SystemExit as refusal:
            assert refusal.code == status
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in arguments else out + err

    return command


def test_stat_gives_usage_largest_first_and_labels_stay_text(path, run):
    fill(path)
    assert run("stat", path, "--json")["usage"] == [
        {"labels": {"tenant": "acme"}, "blocks": 4, "stored_bytes": 32 * KIB},
        {"labels": {"tenant": AWKWARD}, "blocks": 2, "stored_bytes": 16 * KIB},
        {"labels": {}, "blocks": 1, "stored_bytes": 1},
    ]
    lines = [line.split(": ")[1] for line in run("stat", path).splitlines() if "usage " in line]
    assert lines == ["tenant=acme", f"tenant={json.dumps(AWKWARD)}", "no labels"]


def test_purge_removes_and_erases(path, run):
    fill(path)
    assert "4 blocks" in run("purge", path, "--label", "tenant=acme", "--erase")
    assert block(key(0), 64) not in log_file(path).read_bytes()
    assert run("purge", path, "--without", "tenant", "--json") == {"blocks": 1, "unreached": []}
    with kvflash.open_sync(path) as store:
        assert [each in store for each in keys(7)] == [False] * 4 + [True, True, False]


def test_purge_names_a_path_whose_drive_is_away_and_does_not_replace_it(tmp_path, run):
    pair = [tmp_path / "a", tmp_path / "b"]
    fill(pair)
    shutil.move(pair[1], tmp_path / "away")
    result = run("purge", *pair, "--label", "tenant=acme", "--json", status=1)
    assert (result["unreached"], pair[1].exists()) == ([str(pair[1])], False)


def test_dry_run_counts_and_changes_nothing(path, run):
    fill(path)
    dry_run = ("purge", path, "--dry-run", "--erase")
    assert (
        run(*dry_run, "--label=tenant=acme") == "would purge and erase 4 blocks with tenant=acme\n"
    )
    assert run(*dry_run, "--without=tenant", "--json") == {"blocks": 1, "unreached": []}
    assert run("stat", path, "--json")["blocks"] == 7


@pytest.mark.parametrize(
    "line",
    [
        "purge --label tennant=acme --erase",
        "purge --label Tenant=acme --dry-run",
        "purge --label tenant=acme --label tenants=a",
        "purge --without tennant",
        "quota --label tennant=acme --limit 8KiB",
        "quota --without tennant --limit 8KiB",
        "quota --label tennant=acme",
    ],
)
def test_mistyped_name_fails_and_costs_no_block(path, run, line):
    fill(path)
    said = run(*line.split(), path, status=1)
    assert "did you mean tenant?" in said and said.count("\n") == 1
    with kvflash.open_sync(path) as store:
        assert (len(store), store.quotas()) == (7, [])


def test_value_without_blocks_and_quota_before_its_blocks_succeed(path, run):
    fill(path)
    assert "purged 0 blocks" in run("purge", path, "--label", "tenant=other")
    assert "warning" in run("quota", path, "--label", "team=a", "--limit", "1MiB")
    assert len(run("quota", path, "--json")["quotas"]) == 1


@pytest.mark.parametrize("has_unlabelled_block", [False, True])
def test_erasure_reaches_old_copies_when_no_block_has_the_name(path, run, has_unlabelled_block):
    with kvflash.open_sync(path, "16MiB") as store:
        store.put([key(0)], [block(key(0), 8 * KIB)], labels={"tenant": "acme"})
        if has_unlabelled_block:
            store.put([key(1)], [b"whose?"])
        store.flush()
        store.delete([key(0)])
    assert block(key(0), 64) in log_file(path).read_bytes()
    run("purge", path, "--label", "tenant=acme", "--erase", status=int(has_unlabelled_block))
    assert block(key(0), 64) not in log_file(path).read_bytes()


def test_quota_is_set_listed_and_lifted(path, run):
    fill(path)
    quota = {"labels": {"tenant": "acme"}, "limit_bytes": 16 * KIB, "used_bytes": 16 * KIB}
    run("quota", path, "--label", "tenant=acme", "--limit", "16KiB")
    assert run("quota", path, "--json") == {"quotas": [quota]}
    assert "no quota for tenant=Acme" in run(
        "quota", path, "--label=tenant=Acme", "--lift", status=1
    )
    assert run("quota", path, "--label", "tenant=acme", "--lift") == "no quotas\n"


@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        ("purge", 1, "which blocks"),
        ("purge --label tenant", 2, "NAME=VALUE"),
        ("purge --without tenant=a", 2, "must be NAME"),
        ("purge --label tenant=a --label tenant=b", 2, "only one value"),
        ("purge --label tenant=a", 1, "does not exist"),
        ("quota --limit 1GiB", 1, "whose quota"),
        ("quota", 1, "does not exist"),
        ("quota --label tenant=a --limit 200", 1, "200GiB"),
        ("quota --cluster kv", 1, "either"),
    ],
)
def test_mistakes_are_named_and_make_no_store(path, run, line, status, cause):
    assert cause in run(*line.split(), path, status=status)
    assert not path.exists()


def test_prometheus_has_a_bounded_number_of_label_series_that_stay_text(path):
    registry = CollectorRegistry()

    def values():
        families = text_string_to_metric_families(generate_latest(registry).decode())
        (family,) = [each for each in families if each.name == "kvflash_label_stored_bytes"]
        return {sample.labels["value"]: sample.value for sample in family.samples}

    fill(path)
    with kvflash.open_sync(path) as store:
        for number in range(100, 250):
            store.put([key(number)], [bytes(number)], labels={"tenant": str(number)})
        with Exporter(store, registry=registry):
            eventually(lambda: len(values()) == 100)
            assert values()[AWKWARD[:-1] + "\\ud800"] == 16 * KIB
            assert values()["acme"] == 32 * KIB
            store.purge({"tenant": "acme"})
            eventually(lambda: "acme" not in values() and len(values()) == 100)


@pytest.mark.parametrize("line", ["stat", "quota", "purge --label a=b"])
def test_engines_path_names_the_stores_of_its_ranks(path, run, line):
    for name in "rank-0-of-2", "replica-1":
        kvflash.open_sync(path / name, "1MiB").close()
    assert f"{path}/rank-0-of-2, {path}/replica-1" in run(*line.split(), path, status=1)
