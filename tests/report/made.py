"""Stores and models made by hand, so that every figure in a report can be worked out on paper."""

import math

from mlgo.benches.base import Bench, Description, Inspection
from mlgo.collect.race import Lineup, Race
from mlgo.gemm.config import Candidate, from_label
from mlgo.gemm.problem import Problem
from mlgo.outputs import output_at
from mlgo.report.page import write_report
from mlgo.store.records import Cell, Failure, Fault, Timing, Usage
from mlgo.store.setup import Setup
from mlgo.store.store import Store
from mlgo.store.verdicts import Verdict
from mlgo.trees.entry import Entry
from mlgo.trees.forest import Forest
from mlgo.trees.scores import summarise
from mlgo.trees.tree import Leaf

GPU = Setup("mlgo", "1", "derived", "Made-up GPU", "driver 7", "made-up-gpu")
MALI = Setup("mlgo", "1", "derived", "Mali-G710", "r40", "g710")
ACL = Setup("acl", "v52.3.0", "acl", "Mali-G710", "r40", "g710")
TABLE = Setup("table", "0123abcd", "", "times.csv", "")
DEFAULT, FAST, THIRD = "native[1 4 4]", "native[4 4 4]", "native[8 4 4]"
A, B, C = Problem(9, 64, 64), Problem(100, 32, 256), Problem(1000, 8, 16)
FAILED = math.inf


def fill(path, times, *, usage=None, setup=GPU, default=DEFAULT, scatter=0.001):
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
        "tree": Leaf((choice,)),
        "candidates": (*dict.fromkeys((choice, *(label for row in own.values() for label in row))),),
        "pins": {},
        "forest": config and Forest(Leaf(config.strategy), {config.strategy: Leaf(config.leaf)}),
        "problems": tuple(own),
    }
    return Entry(dtype=dtype, setup=setup, **usual | fields)


class Exact(Bench):
    """Times a cell at just what `times` says."""

    def __init__(self, times, setup):
        self.times, self.setup = times, setup

    def describe(self):
        return Description(self.setup)

    def inspect(self, cells):
        return dict.fromkeys(cells, Inspection())

    def measure(self, requests, deadline):
        for request in requests:
            time_us = self.times[request.problem].get(request.candidate, FAILED)
            yield request.answered(Failure(Fault.RUN) if time_us == FAILED else Timing(time_us))


def raced(times, model, *, usage=None, setup=GPU, default=DEFAULT, single=None, **_):
    """The result of racing `model` on the problems of `usage`, or on all of its type."""
    usage = usage or {problem: Usage() for problem in times if problem.dtype == model.dtype}
    lineups = [Lineup(p, use, Candidate(default), Candidate(model.choose(p))) for p, use in usage.items()]
    race = Race(Exact(times, setup), lineups, single and Candidate(single), seed=0)
    race.run(0, math.inf, lambda _: None)
    return race.result()


def report(
    folder, times, entries=None, *, heuristics="heuristics.mlgo", race=True, single=None, **conditions
):
    """The verdict's sentences. The page is `folder`/report.html."""
    number = fill(folder / "timings.db", times, **conditions)
    entries = entries or [entry(times, setup=conditions.get("setup", GPU))]
    with Store(folder / "timings.db", write=True) as store:
        for model in entries if race else ():
            result = raced(times, model, single=single, **conditions)
            store.add_verdict(number, Verdict(network="net", dtype=model.dtype, race=result))
        return write_report(folder / "report.html", store, number, entries, output=output_at(heuristics))
