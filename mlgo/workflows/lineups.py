"""Who races on each problem: the baseline, the file's choice and the best single candidate."""

import math
from collections.abc import Mapping
from contextlib import suppress

from mlgo.acl.obeys import crash, obeyed
from mlgo.collect.race import Lineup
from mlgo.errors import MlgoError
from mlgo.gemm.candidate import ACL_DEFAULT, Candidate
from mlgo.gemm.config import config_obstacle
from mlgo.gemm.problem import Problem
from mlgo.heuristics.choosers import Chooser
from mlgo.learn.dataset import dataset
from mlgo.learn.single import best_by_total_time
from mlgo.options import BenchOptions
from mlgo.timings.bench import Application, Bench, Request
from mlgo.timings.records import Table, Usage

_LEAST_KNOWN = 0.5  # of the network's arithmetic, for its best single candidate to count as known


def lineups_of(
    bench: Bench, usage: Mapping[Problem, Usage], chooser: Chooser, single: Candidate | None
) -> list[Lineup]:
    """Where the bench has no baseline, `single` stands in. A problem that lacks either cell has no lineup."""
    lineups = []
    for problem, use in usage.items():
        if not (baseline := bench.baseline(problem) or single):
            continue
        choice = chooser.choose(problem)
        if isinstance(bench, Application):
            choice = bench.choice(problem, choice)
        elif not (choice and _runs(choice, problem, bench)):
            choice = baseline
        # A choice that the bench rules out does race, and fails: exported code would give it too.
        if bench.traits.rules_out or all(bench.form(problem, c) is not None for c in (baseline, choice)):
            lineups.append(Lineup(problem, use, baseline, choice))
    return lineups


def best_single(
    bench: Bench, usage: Mapping[Problem, Usage], stored: Table, options: BenchOptions
) -> Candidate | None:
    """By total time on `usage`, which is of one data type; None if too little of it has been timed."""
    times = stored.times if bench.traits.on_device else _every_cell(bench, usage)
    known = {problem: times[problem] for problem in usage if problem in times}
    flops = {problem: problem.flops * use.count for problem, use in usage.items()}
    if known and sum(flops[problem] for problem in known) >= _LEAST_KNOWN * sum(flops.values()):
        dtype, reader = next(iter(usage)).dtype, options.reader or bench.setup.reader
        with suppress(MlgoError):  # no candidate is left to choose from
            return best_by_total_time(dataset(Table(known), dtype, reader, not options.no_images), usage)
    return None


def _runs(choice: Candidate, problem: Problem, bench: Bench) -> bool:
    """Whether the file's reader would run this answer, and not fall back on its baseline."""
    if choice == ACL_DEFAULT:
        return bench.default(problem.dtype) == ACL_DEFAULT
    if not choice.config:
        return True
    if bench.setup.reader == "acl":
        return obeyed(choice.config, problem.dtype) or bool(crash(choice.config, problem.dtype))
    return not config_obstacle(choice.config, problem.dtype)


def _every_cell(bench: Bench, usage: Mapping[Problem, Usage]) -> dict[Problem, dict[str, float]]:
    """Of a bench whose cells cost nothing. One that it lacks counts as failed."""
    times: dict[Problem, dict[str, float]] = {problem: {} for problem in usage}
    requests = [Request(p, candidate) for p in usage for candidate in bench.candidates(p.dtype, "exhaustive")]
    for cell in bench.measure(requests, math.inf):
        times[cell.problem][cell.candidate] = cell.time_us
    return times
