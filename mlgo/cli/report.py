"""`mlgo report`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from mlgo import options
from mlgo.cli.output import next_step, print_text, warn
from mlgo.files import Kind, require_outputs


def command(
    store: options.StorePath = options.STORE,
    setup: options.SetupId = None,
    model: options.ModelPath = options.MODEL,
    output: Annotated[
        Path, Option("-o", "--output", metavar="HTML", help="The page to write.")
    ] = options.REPORT,
) -> None:
    """Say whether the trees are worth shipping, and write the evidence as one HTML page that works offline.

    The verdict is that of the last race of this model, by `mlgo tune` or `mlgo verify`. With no race, the
    gain is not verified, and the page gives the command. Nothing is timed anew.

    Example: mlgo report -o resnet50.html
    """
    from mlgo.acl.advice import export_warnings
    from mlgo.cli.inputs import choose_setup, load_model
    from mlgo.store.store import Store

    require_outputs((output, Kind.PAGE), inputs=[store, model])
    with Store(store) as timings:
        entries, chosen = load_model(model), choose_setup(timings, setup)

        from mlgo.report.page import write_report

        sentences = write_report(output, timings, chosen, entries, model=model)
    print_text("\n".join(sentences))
    for warning in dict.fromkeys(line for entry in entries if entry.ip for line in export_warnings(entry)):
        warn(warning)
    print_text(f"\nWrote {output}.")
    next_step(f"open {shlex.quote(str(output))} in a browser")
