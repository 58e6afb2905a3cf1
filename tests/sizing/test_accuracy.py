import os
import shutil

import pytest

from kvflash.sizing.accuracy import compare
from kvflash.sizing.fleet import Fleet
from tests.sizing.traffic import chat_requests

_MEMORY = "/dev/shm"


@pytest.mark.parametrize(
    ("fleet", "stores", "traffic", "budget_share"),
    [
        (Fleet(), 1, (1500, 300), None),
        (Fleet(4, 2, "random"), 2, (1500, 200), None),
        # Short conversations, or which put happens to be dropped would decide several percent.
        (Fleet(), 1, (3000, 60, 0.7, (1, 2)), 0.7),
    ],
    ids=["one", "hosts", "budget"],
)
def test_plan_agrees_with_a_replay_through_real_stores(
    tmp_path, fleet, stores, traffic, budget_share
):
    # A tmpfs spares the drive some GiB of writes.
    roomy = os.access(_MEMORY, os.W_OK) and shutil.disk_usage(_MEMORY).free > 1 << 30
    requests, directory = chat_requests(*traffic), _MEMORY if roomy else tmp_path
    found = compare(requests, fleet, stores, 1500 * stores, 64 << 10, directory, budget_share)
    assert abs(found.hit_error) <= 0.03 and abs(found.written_error) <= 0.15, found
