import pytest

import mmhandlers
from tests.cli.commands import command
from tests.cli.stand_in_model import StandIn


@pytest.fixture
def model(monkeypatch, tmp_path):
    """Every command gets a stand-in for its model, in an empty folder. `model.batch(...)` runs batch."""
    stand_in = StandIn()
    monkeypatch.setitem(vars(mmhandlers), "EndpointHandler", stand_in)
    monkeypatch.chdir(tmp_path)

    def batch(source, *flags, out="out.jsonl", name="one"):
        stand_in.items.clear()
        return command("batch", source, "--out", out, "--model", name, *flags)

    stand_in.batch = batch
    return stand_in


@pytest.fixture
def tables():
    pytest.importorskip("openpyxl")
    pytest.importorskip("pyarrow")
