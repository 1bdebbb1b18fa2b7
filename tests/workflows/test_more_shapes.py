"""What is measured beside the shapes that were named."""

import hashlib
from contextlib import closing
from dataclasses import replace

import psutil
import pytest

from mlgo.collect.progress import SILENT
from mlgo.options import CollectOptions, ShapeOptions
from mlgo.shapes.suites import further_problems
from mlgo.shapes.workload import load_workload
from mlgo.store.store import Store
from mlgo.workflows.collect import collect_on
from mlgo.workflows.tuning import Trainer
from tests.collect.simulated import LABELS, Simulated


class AnyShape(Simulated):
    def describe(self):
        return replace(super().describe(), runs_any_shape=True)


def collected(folder, source, bench, *, for_file=False, **flags):
    options = CollectOptions(sources=[source], store=folder / "timings.db", **flags)
    summary = collect_on(bench, load_workload(options), options, 600, SILENT, for_file=for_file)
    with Store(options.store) as store:
        return summary, store.table(1)


def test_the_first_problems_of_general_never_change():
    problems = load_workload(ShapeOptions(sources=["general"])).problems
    assert hashlib.sha256(" ".join(map(str, problems)).encode()).hexdigest()[:12] == "4e0caead25e5"


def test_a_faster_device_gets_larger_problems():
    slow, fast = (max(p.flops for p in further_problems(rate)) for rate in (1e5, 4e7))
    assert slow <= 6e9 < 5e10 < fast


def test_general_grows_while_the_budget_lasts_and_then_rests(tmp_path):
    summary, table = collected(tmp_path, "general", Simulated(), level="rapid")
    assert (len(table.times), len(table.usage), summary.timed, summary.complete) == (1000, 1000, 1000, True)
    assert collected(tmp_path, "general", Simulated(), level="rapid")[0].measured == 0


def test_general_does_not_grow_to_use_up_a_number_of_cells(tmp_path):
    _, table = collected(tmp_path, "general", Simulated(), level="rapid", max_measurements=5000)
    assert len(table.times) == 231


def test_a_networks_file_tries_its_winners_on_other_shapes(tmp_path):
    _, table = collected(tmp_path, "resnet50", AnyShape(), for_file=True)
    winners = {min(table.times[problem], key=table.times[problem].get) for problem in table.usage}
    others = [row for problem, row in table.times.items() if problem not in table.usage]
    assert len(others) > 60
    assert {label for row in others for label in row} == {*LABELS[:6], *winners} != set(LABELS)


@pytest.mark.parametrize(("bench", "for_file"), [(AnyShape, False), (Simulated, True)])
def test_neither_collect_nor_a_users_kernels_get_other_shapes(tmp_path, bench, for_file):
    assert len(collected(tmp_path, "resnet50", bench(), for_file=for_file)[1].times) == 21


def test_a_process_of_its_own_trains_the_same_trees(tmp_path):
    _, table = collected(tmp_path, "resnet50", Simulated())
    entries, before = [], set(psutil.Process().children())
    for own_process in False, True:
        with closing(Trainer(own_process=own_process)) as trainer:
            entries.append(trainer.train(table, seed=3))
            assert len(set(psutil.Process().children()) - before) == own_process
    assert entries[0] == entries[1]
