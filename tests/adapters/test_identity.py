"""The rule for an engine's identity, without an engine."""

import dataclasses

import numpy as np
import pytest

from kvflash.adapters.backend import Harmless, Identity


@dataclasses.dataclass
class Config:
    port: int = 1
    inner: object = None

    def to_dict(self):
        return {}


def describe(values, harmless=""):
    return Identity("").settings(values, Harmless(harmless))


def test_harmless_names_match_whole_and_only_a_star_is_special():
    harmless = Harmless("port log_* cache.size")
    names = ["port", "log_level", "cache.size", "export", "ports", "cache_size", "a.log_level"]
    assert [name for name in names if name in harmless] == names[:3]


def test_every_setting_counts_unless_it_is_listed_under_its_whole_name():
    config = Config(inner=Config(port=2))
    config.added_later = True
    assert describe(config, "inner.port") == {
        "port": 1,
        "inner": {"inner": None},
        "added_later": True,
    }


def test_array_counts_by_every_value():
    first, second = np.ones(5000), np.ones(5000)
    second[2500] = 2
    assert describe({"scales": first}) != describe({"scales": second})


def test_class_counts_by_its_name():
    assert describe({"kind": Config}) != describe({"kind": Harmless})


def test_setting_that_names_a_file_counts_by_its_contents(tmp_path):
    for name, text in [("a", "one"), ("b", "one"), ("c", "two")]:
        (tmp_path / name).write_text(text)
    first, copy, other = (describe({"scales": tmp_path / name}) for name in "abc")
    assert first == copy != other


def test_variables_count_but_for_harmless_ones_and_kubernetes_service_links(monkeypatch):
    for name in ("LAYOUT", "SUPPORT", "LOG", "SERVICE_HOST", "PORT", "PORT_80_TCP_ADDR"):
        monkeypatch.setenv(f"ENGINE_{name}", "1")
    described = Identity("").variables(("ENGINE_",), Harmless("ENGINE_LOG"))
    assert described == {"ENGINE_LAYOUT": "1", "ENGINE_SUPPORT": "1"}


@pytest.mark.parametrize(
    ("value", "namespace", "lasts"), [(1, "", True), (object(), "", False), (object(), "v1", True)]
)
def test_identity_lasts_only_if_it_is_established_or_vouched_for(caplog, value, namespace, lasts):
    seals = set()
    for _ in range(2):
        identity = Identity(namespace)
        identity.settings({"hook": value}, Harmless(""))
        seals.add(identity.seal())
    assert len(seals) == (1 if lasts else 2)
    assert caplog.text.count("the setting hook") == (0 if lasts else 2)
