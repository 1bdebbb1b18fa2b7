"""How `train` and `evaluate` print scores."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from mlgo.cli.output import print_table, print_text
from mlgo.wording import count, percent

if TYPE_CHECKING:
    from mlgo.heuristics.scores import Score, Scores

UNSEEN = "trees, unseen problems"
MEASURED = "trees, measured problems"


def print_scores(scores: Scores, trees: Mapping[str, Score | None]) -> None:
    """`trees` are the rows about the trees. The first of them has its worst shapes named."""
    rows = {name: score for name, score in trees.items() if score}
    first = next(iter(rows), None)
    for name, baseline in ("best single", scores.single), ("default", scores.default):
        if baseline:
            rows[f"{name}: {baseline.candidate}"] = baseline.score
    header = ["share of best", "mean", "5th pct", "worst", "problems"]
    header += ["over default"] if scores.default else []
    print()
    cells = (_row(name, score)[: len(header)] for name, score in rows.items())
    print_table(header, cells, align="<".ljust(len(header), ">"))
    if scores.sparse:
        print(
            f"\nOnly {scores.cells:,} of {scores.problems * scores.candidates:,} cells were measured, so "
            '"best" is the best measured, and the true shares may be lower.'
        )
    for name, score in rows.items():
        if score.unmeasured:
            print_text(
                f"  {name}: leaves out {count(score.unmeasured, 'problem')} where the choice was not "
                f"measured; with the slowest time there, the mean is {percent(score.floor)}."
            )
        if score.failed:
            print_text(f"  {name}: failed on {count(score.failed, 'problem')}, counted as the slowest time.")
    if first and (worst := rows[first].worst_problems):
        print(f"\nWorst shapes ({first}):")
        lines = ((",".join(map(str, w.problem.shape)), percent(w.share), w.chosen, w.best) for w in worst)
        print_table(("m,n,k,b", "share", "chosen", "best"), lines, align="<>")


def table_size(scores: Scores) -> str:
    sizes = (scores.problems, "problem"), (scores.candidates, "candidate"), (scores.cells, "cell")
    return ", ".join(count(*size) for size in sizes)


def _row(name: str, score: Score) -> list[object]:
    shares = map(percent, (score.mean, score.p5, score.worst))
    return [name, *shares, score.problems, f"{score.gain:.2f}x" if score.gain else "-"]
