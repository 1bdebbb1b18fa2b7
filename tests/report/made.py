"""Stores and models made by hand, so that every figure in a report can be worked out on paper."""

import math

from mlgo.gemm.config import from_label
from mlgo.gemm.problem import Problem
from mlgo.heuristics.forest import Forest
from mlgo.heuristics.model import Entry
from mlgo.heuristics.scores import summarise
from mlgo.heuristics.tree import Leaf
from mlgo.report.page import write_report
from mlgo.timings.records import Cell, Failure, Fault, Timing
from mlgo.timings.setup import Setup
from mlgo.timings.store import Store

GPU = Setup("mlgo", "1", "derived", "Made-up GPU", "driver 7", "made-up-gpu")
MALI = Setup("mlgo", "1", "acl", "Mali-G710", "r40", "g710")
TABLE = Setup("table", "0123abcd", "", "times.csv", "")
DEFAULT, FAST, THIRD = "native[1 4 4]", "native[4 4 4]", "native[8 4 4]"
A, B, C = Problem(9, 64, 64), Problem(100, 32, 256), Problem(1000, 8, 16)
FAILED = math.inf


def fill(path, times, *, usage=None, setup=GPU, default=DEFAULT, scatter=0.001, drift=()):
    """Each time gets five samples, about `scatter` apart; none if that is None."""

    def result(time_us):
        if time_us == FAILED:
            return Failure(Fault.BUILD, "error: out of <registers>")
        steps = () if scatter is None else (-2, -1, 0, 1, 2)
        return Timing(time_us, tuple(time_us * (1 + step * scatter) for step in steps))

    with Store(path, write=True) as store:
        number = store.register(setup, {problem.dtype: default for problem in times if default})
        store.set_usage(number, usage or {})
        store.add(number, (Cell(p, c, result(t)) for p, row in times.items() for c, t in row.items()))
        for slowdown in drift:
            store.add_drift(number, slowdown)
    return number


def entry(times, choice=FAST, *, setup=GPU, dtype="f32", **fields):
    """A model that always answers `choice`, unless `fields` give it a tree or pins."""
    own = {problem: row for problem, row in times.items() if problem.dtype == dtype}
    choices, config = dict.fromkeys(own, choice), from_label(choice)
    usual = {
        "ip": setup.ip if setup else "",
        "reader": setup.reader if setup else "mlgo",
        "ranges": dict.fromkeys("mnkb", (1, 1000)),
        "scores": summarise(
            own,
            unseen=choices if len(own) > 1 else {},
            measured=choices,
            baselines=dict.fromkeys(own, DEFAULT),
        ),
        "tree": Leaf(choice),
        "pins": {},
        "forest": config and Forest(Leaf(config.strategy), {config.strategy: Leaf(config.leaf)}),
        "problems": tuple(own),
    }
    return Entry(dtype=dtype, setup=setup, **usual | fields)


def report(folder, times, entries=None, *, heuristics="heuristics.mlgo", **conditions):
    """The verdict's sentences. The page is `folder`/report.html."""
    number = fill(folder / "timings.db", times, **conditions)
    entries = entries or [entry(times, setup=conditions.get("setup", GPU))]
    with Store(folder / "timings.db") as store:
        return write_report(folder / "report.html", store, number, entries, heuristics=heuristics)
