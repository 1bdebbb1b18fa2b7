"""`mlgo evaluate`."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from mlgo import options
from mlgo.cli.output import next_step, print_json, print_text
from mlgo.cli.scores import MEASURED, UNSEEN, print_scores, table_size
from mlgo.text import count

if TYPE_CHECKING:
    from mlgo.learn.evaluation import Evaluation


def command(
    file: Annotated[Path, Argument(metavar="FILE", help="A .mlgo file or a model.")],
    table: Annotated[Path, Argument(metavar="TABLE", help="A timing table, as `mlgo dump` writes.")],
    json: options.Json = False,
) -> None:
    """Score the choices of a .mlgo file or a model against the best times in a table.

    Example: mlgo evaluate model.json timings.csv
    """
    from mlgo.cli.inputs import load_tables
    from mlgo.document import encode
    from mlgo.learn.evaluation import evaluate

    evaluations = evaluate(file, load_tables([table]))
    if json:
        print_json({"file": str(file), "table": str(table), "entries": encode(evaluations)})
    else:
        for evaluation in evaluations:
            _print(evaluation)
    next_step(f"mlgo predict {shlex.quote(str(file))} M N K")


def _print(evaluation: Evaluation) -> None:
    scores = evaluation.scores
    print_text(f"{evaluation.ip} {evaluation.dtype}: {table_size(scores)}".lstrip())
    if evaluation.uncovered:
        print(f"Beyond the trained range: {count(evaluation.uncovered, 'problem')}.")
    rows = {UNSEEN: scores.unseen, MEASURED: scores.measured}
    if not any(rows.values()):
        print("A .mlgo file does not list its training problems, so any in this table flatter the score.")
        print("Give the model instead to score them apart.")
        rows = {"trees, all problems": evaluation.overall}
    print_scores(scores, rows | {"trees, all problems, of the best that ACL obeys": evaluation.obeyed})
    print()
