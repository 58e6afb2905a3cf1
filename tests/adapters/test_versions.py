import re

import pytest

from kvflash.core.versions import TESTED, warn_if_untested
from tests.support import ROOT


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(name, version):
        folder = tmp_path / f"{name}-{version}.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")

    monkeypatch.setattr("sys.path", [str(tmp_path)])
    warn_if_untested.cache_clear()
    yield install
    warn_if_untested.cache_clear()


@pytest.mark.parametrize("suffix", ["1", "rc1", ".post9", ".dev3+g1234567"])
def test_each_untested_engine_gets_one_warning(install, caplog, suffix):
    for name, versions in TESTED.items():
        install(name, versions[0] + suffix)
    for name in [*TESTED, *TESTED]:
        warn_if_untested(name)
    for record, (name, versions) in zip(caplog.records, TESTED.items(), strict=True):
        assert (record.name, record.levelname) == ("kvflash", "WARNING")
        assert f"{name} {versions[0]}{suffix} has not been tested" in record.message
        assert record.message.endswith(", ".join(versions))


@pytest.mark.parametrize("build", ["", "+cu130"])
def test_a_tested_release_gets_no_warning_in_any_build(install, caplog, build):
    for name, versions in TESTED.items():
        install(name, versions[-1] + build)
        warn_if_untested(name)
    assert not caplog.records


def test_an_engine_without_metadata_gets_a_warning_and_no_error(install, caplog):
    warn_if_untested("vllm")
    assert "vllm of an unknown version" in caplog.text


def test_every_release_that_the_engines_tests_install_counts_as_tested():
    files = {path.stem: path.read_text() for path in (ROOT / "tools" / "engines").glob("*.txt")}
    for name in ("lmcache", "sglang", "transformers", "vllm"):
        # That environment's vLLM runs only LMCache's connector, and never the adapter for vLLM.
        other = "lmcache-vllm" if name == "vllm" else None
        lists = "".join(text for stem, text in files.items() if stem != other)
        pinned = set(re.findall(rf"^{name}==(.+)$", lists, re.MULTILINE))
        assert pinned and pinned <= set(TESTED[name])
