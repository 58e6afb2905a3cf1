import json

import pytest

from kvflash.cli.main import main


@pytest.fixture
def plan(capsys):
    def run(*arguments):
        assert main(["plan", *arguments]) == 0
        out, err = capsys.readouterr()
        assert not err
        return json.loads(out) if "--json" in arguments else " ".join(out.split())

    return run
