"""`mlgo verify`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from mlgo.cli.output import next_step
from mlgo.options import Json, VerifyOptions


def command(
    file: Annotated[Path, Argument(metavar="FILE", help="A .mlgo file or a model.")],
    options: VerifyOptions,
    json: Json = False,
) -> None:
    """Race a file against no file on the problems of each SOURCE, and say whether it is faster.

    Everything is timed afresh, in shuffled rounds. With no SOURCE, it takes the network that was last raced
    or collected in the store, or else `general`.

    Example: mlgo verify heuristics.mlgo resnet50
    """
    from mlgo.cli.progress import ProgressPrinter
    from mlgo.cli.verdicts import print_verdicts, print_verdicts_as_json
    from mlgo.workflows.verify import require_a_race, verify

    with ProgressPrinter() as printer:
        verdicts = verify(file, options, printer)
    (print_verdicts_as_json if json else print_verdicts)(verdicts)
    require_a_race([verdict for _, verdict in verdicts])
    if any(verdict.race.out_of_time for _, verdict in verdicts):
        next_step("the same command with a larger --budget")
