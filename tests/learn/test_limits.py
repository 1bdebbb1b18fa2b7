"""No tree outgrows what ACL loads. The limit is lowered here, since reaching it takes 25,000 problems."""

import math
import random
from dataclasses import replace

import pytest

from mlgo import MlgoError, Problem
from mlgo.gemm.config import ACL_DEFAULT
from mlgo.learn.train import train
from mlgo.outputs import output_at
from mlgo.store.records import Table
from mlgo.store.setup import Setup
from mlgo.trees.model import read_model, write_model
from mlgo.trees.tree import Branch, Leaf, nodes

ONE, OTHER = "reshaped-only-rhs[4 4 4 8 1 1 0]", "reshaped-only-rhs[2 8 4 8 1 1 0]"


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
def test_the_least_useful_pins_give_way_and_the_user_is_told(tmp_path, rival):
    table = lottery(rival, [2.0] * 140 + [math.inf] * 10)
    write_model(tmp_path / "model.json", train(table, reader="acl", max_nodes=200))
    (entry,) = read_model(tmp_path / "model.json")
    output_at(tmp_path / "all.mlgo").write([entry])
    assert all(len(list(nodes(tree))) <= 200 for tree in (entry.tree, *entry.forest.trees.values()))
    assert 15 < len(entry.pins) < 50
    assert f"only the {len(entry.pins)} most useful of" in entry.warnings[0]
    assert all(row[entry.choose(problem)] < math.inf for problem, row in table.times.items())


def test_a_pin_that_avoids_a_failure_never_gives_way():
    with pytest.raises(MlgoError, match="where it failed"):
        train(lottery(OTHER, [math.inf] * 150), max_nodes=200)


def test_a_model_that_would_be_refused_is_not_written(tmp_path):
    (entry,) = train(lottery(OTHER, [2.0]))
    tree = Leaf((ONE,))
    for size in range(1, 17):  # to 131,071 nodes
        tree = Branch("m", "<=", size, tree, tree)
    with pytest.raises(MlgoError, match="ACL loads at most 100,000"):
        write_model(tmp_path / "model.json", [replace(entry, tree=tree)])
    assert not list(tmp_path.iterdir())
