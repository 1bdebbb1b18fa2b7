"""`mlgo compare`: what a heuristics file can do for a network, and what it did."""

from typing import Annotated

from typer import Argument

from mlgo import options
from mlgo.cli.breakdown import print_breakdown
from mlgo.cli.comparison import print_comparison


def command(
    before: Annotated[str, Argument(metavar="PROFILE", help="An Arm NN profile taken without the file.")],
    after: Annotated[
        str | None, Argument(metavar="[AFTER]", help="One of the same network, taken with it.")
    ] = None,
    json: options.Json = False,
) -> None:
    """Show what share of an Arm NN profile a .mlgo file can touch, or compare two, layer by layer.

    Example: mlgo compare without.txt with.txt
    """
    from mlgo.shapes.armnn.comparison import break_down, compare

    if after is None:
        print_breakdown(break_down(before), json=json)
    else:
        print_comparison(compare(before, after), json=json)
