"""How `train` and `evaluate` print scores."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from mlgo.cli.output import print_table, print_text
from mlgo.text import FAILURE_COUNTS, NO_SCORE, count, percent, ratio

if TYPE_CHECKING:
    from mlgo.trees.scores import Score, Scores

UNSEEN = "trees, unseen problems"
MEASURED = "trees, measured problems"


def print_scores(scores: Scores, trees: Mapping[str, Score | None], *, gains: bool = True) -> None:
    """`trees` are the rows about the trees. The first of them has its worst shapes named."""
    rows = {name: score for name, score in trees.items() if score}
    first = next(iter(rows), None)
    for name, named in ("best single", scores.single), ("default", scores.default):
        if named:
            rows[f"{name}: {named.candidate}"] = named.score
    if not rows:
        print(f"\n{NO_SCORE}")
        return
    columns: dict[str, Callable[[Score], object]] = {"mean": lambda score: percent(score.mean)}
    if scores.sparse:
        columns["floor"] = lambda score: percent(score.floor)
    columns["5th pct"] = lambda score: percent(score.p5)
    columns["worst"] = lambda score: percent(score.worst)
    columns["problems"] = lambda score: score.problems
    if gains and scores.default:
        columns["over default"] = lambda score: ratio(score.gain) if score.gain else "-"
    print()
    cells = ([name, *(column(score) for column in columns.values())] for name, score in rows.items())
    print_table(["share of best", *columns], cells, align="<" + ">" * len(columns))
    print("\nA share of best is the best time / the chosen time. A cell is one candidate on one problem.")
    if scores.sparse:
        print(
            f"Only {scores.cells:,} of {scores.problems * scores.candidates:,} cells were measured, so "
            '"best" is the best measured, and the true shares may be lower.\n'
            "The mean leaves out problems where the choice was not measured. The floor gives them their "
            "slowest time."
        )
    if "over default" in columns:
        print("Stored timings flatter the trees that they chose. `mlgo verify` measures the gain afresh.")
    for name, score in rows.items():
        if score.failed:
            print_text(f"  {name}: failed on {count(score.failed, 'problem')}, {FAILURE_COUNTS}.")
    if first and (worst := rows[first].worst_problems):
        print(f"\nWorst shapes ({first}):")
        lines = ((",".join(map(str, w.problem.shape)), percent(w.share), w.chosen, w.best) for w in worst)
        print_table(("m,n,k,b", "share", "chosen", "best"), lines, align="<>")


def table_size(scores: Scores) -> str:
    sizes = (scores.problems, "problem"), (scores.candidates, "candidate"), (scores.cells, "cell")
    return ", ".join(count(*size) for size in sizes)
