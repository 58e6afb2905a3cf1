"""When `compress="auto"` steps back. The speeds are given, since a test must not time anything."""

import itertools
import time

import pytest

from kvflash.log.pace import Pace
from tests.support import MIB

PUT_BYTES = 10 * MIB


def choices(monkeypatch, setting, encode_gbs, write_gbs, demand_gbs):
    """Of the later half of 2,000 puts, the share that is compressed."""
    pace, chosen = Pace(), []
    for now in itertools.islice(itertools.count(1, PUT_BYTES / demand_gbs / 1e9), 2000):
        monkeypatch.setattr(time, "monotonic", lambda now=now: now)
        chosen.append(pace.compresses(setting, PUT_BYTES))
        pace._writing.add(now - PUT_BYTES / write_gbs / 1e9, now, PUT_BYTES)
        if chosen[-1]:
            pace._encoding.add(now - PUT_BYTES / encode_gbs / 1e9, now, PUT_BYTES)
    monkeypatch.undo()
    return sum(chosen[1000:]) / 1000


@pytest.mark.parametrize(
    "setting, encode_gbs, write_gbs, demand_gbs",
    [("auto", 4, 1, 1), ("auto", 2, 6, 0.3), (True, 2, 6, 2)],
    ids=["slow drive", "idle encoder", "forced"],
)
def test_every_put_is_compressed(monkeypatch, setting, encode_gbs, write_gbs, demand_gbs):
    assert choices(monkeypatch, setting, encode_gbs, write_gbs, demand_gbs) == 1


def test_encoder_that_holds_the_drive_up_is_only_tried_now_and_then(monkeypatch):
    assert 0 < choices(monkeypatch, "auto", encode_gbs=2, write_gbs=6, demand_gbs=2) < 0.01


def test_compression_that_is_off_is_never_tried(monkeypatch):
    assert choices(monkeypatch, False, encode_gbs=4, write_gbs=1, demand_gbs=1) == 0
