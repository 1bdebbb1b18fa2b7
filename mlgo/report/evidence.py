"""What a store holds about one entry of a model: its race, its layers and its failures."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from mlgo.heuristics.entry import Entry
from mlgo.heuristics.scores import Times
from mlgo.timings.records import Cell, Failure, Fault, Table, Usage
from mlgo.timings.store import Store
from mlgo.timings.verdicts import RacedProblem, Verdict


def verdict_on(entry: Entry, verdicts: Sequence[Verdict]) -> Verdict | None:
    """The first of `verdicts` in whose races the file made just the choices that `entry` makes."""
    for verdict in verdicts:
        raced = (*verdict.race.problems, *(verdict.unseen.problems if verdict.unseen else ()))
        if (
            verdict.dtype == entry.dtype
            and raced
            and all(entry.choose(x.problem) == x.candidate for x in raced)
        ):
            return verdict
    return None


def layers(entry: Entry, verdict: Verdict | None, table: Table) -> list[RacedProblem]:
    """Those of the race, the costliest first. With no race: those collected, with no times, by their work."""
    if verdict:
        rows = list(verdict.race.problems)
    else:
        asked = {problem: usage for problem, usage in table.usage.items() if problem.dtype == entry.dtype}
        rows = [
            RacedProblem(
                problem=p, count=use.count, names=use.names, baseline="", candidate=entry.choose(p) or ""
            )
            for p, use in (asked or dict.fromkeys(entry.problems, Usage())).items()
        ]
    return sorted(rows, key=lambda row: (-row.count * (row.file_us or 0), -row.count * row.problem.flops))


def failures(store: Store, setup: int, times: Times) -> Mapping[Fault, Sequence[Cell]]:
    found = defaultdict(list)
    with store.database.transaction():
        for problem, row in times.items():
            for label in (label for label, time_us in row.items() if time_us == math.inf):
                if isinstance(result := store.result(setup, problem, label), Failure):
                    found[result.fault].append(Cell(problem, label, result))
    return found
