"""No tree outgrows what ACL loads. The limit is lowered here, since reaching it takes 25,000 problems."""

import math
import random

import pytest

from mlgo import MlgoError, Problem
from mlgo.gemm.config import ACL_DEFAULT
from mlgo.learn.train import train
from mlgo.store.records import Setup, Table
from mlgo.trees.export import export
from mlgo.trees.model import read_model, write_model

ONE, OTHER = "reshaped-only-rhs[4 4 4 8 1 1 0]", "reshaped-only-rhs[2 8 4 8 1 1 0]"


def lower_limit(monkeypatch):
    for module in "heuristics.model", "heuristics.dotmlgo.reader", "learn.limits":
        monkeypatch.setattr(f"mlgo.{module}.MAX_NODES", 200)


def lottery(rival, losses):
    """No tree can tell which of two candidates loses, so half of the problems want a pin."""
    rng = random.Random(0)
    times = {
        Problem(*rng.sample(range(1, 5000), 3)): dict(
            zip(rng.sample([ONE, rival], 2), (1.0, loss), strict=True)
        )
        for loss in losses
    }
    defaults = {"f32": rival} if rival == ACL_DEFAULT else {}
    return Table(times, defaults=defaults, setup=Setup("table", "", "", "a GPU", "", "g710"))


@pytest.mark.parametrize("rival", [OTHER, ACL_DEFAULT])
def test_the_least_useful_pins_give_way_and_the_user_is_told(monkeypatch, tmp_path, rival):
    lower_limit(monkeypatch)
    table = lottery(rival, [2.0] * 140 + [math.inf] * 10)
    write_model(tmp_path / "model.json", train(table, reader="acl"))
    (entry,) = read_model(tmp_path / "model.json")
    export(tmp_path / "all.mlgo", [entry])
    assert 15 < len(entry.pins) < 50
    assert f"only the {len(entry.pins)} most useful of" in entry.warnings[0]
    assert all(row[entry.choose(problem)] < math.inf for problem, row in table.times.items())


def test_a_pin_that_avoids_a_failure_never_gives_way(monkeypatch):
    lower_limit(monkeypatch)
    with pytest.raises(MlgoError, match="where it failed"):
        train(lottery(OTHER, [math.inf] * 150))


def test_a_model_that_would_be_refused_is_not_written(monkeypatch, tmp_path):
    entries = train(lottery(OTHER, [2.0] * 150))
    monkeypatch.setattr("mlgo.trees.model.MAX_NODES", 200)
    with pytest.raises(MlgoError, match="ACL loads at most 200"):
        write_model(tmp_path / "model.json", entries)
    assert not list(tmp_path.iterdir())
