"""`mlgo collect`."""

import shlex

from mlgo.cli.output import next_step, warn
from mlgo.options import STORE, CollectOptions
from mlgo.text import count


def command(options: CollectOptions) -> None:
    """Time candidates on the problems of each SOURCE, `general` by default.

    It measures first what matters most, stores results as they arrive, and resumes when run again.

    Example: mlgo collect resnet50 --budget 2m
    """
    from mlgo.cli.collecting import CollectionPrinter
    from mlgo.workflows.collect import collect

    with CollectionPrinter(options) as printer:
        summaries = collect(options, printer)
    if not any(summary.timed for summary in summaries):
        return
    if unlisted := sorted({label for summary in summaries for label in summary.unlisted}):
        warn(
            f"{options.store} has timings of {count(len(unlisted), 'candidate')} that the bench file no "
            f"longer lists, first {unlisted[0]}, and `mlgo train` may choose them. `mlgo tune` does not"
        )
    train = ["mlgo", "train"]
    train += ["--store", str(options.store)] if options.store != STORE else []
    train += ["--setup", str(summaries[0].setup_id)] if len(summaries) > 1 else []
    train += (
        ["--for", options.reader] if options.reader and options.reader != summaries[0].setup.reader else []
    )
    next_step(shlex.join(train + ["--no-images"] * options.no_images))
