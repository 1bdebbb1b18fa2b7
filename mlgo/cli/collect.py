"""`mlgo collect`."""

import shlex
from typing import TYPE_CHECKING

from mlgo.cli import options
from mlgo.cli.job import takes_job
from mlgo.cli.output import next_step

if TYPE_CHECKING:
    from mlgo.workflows.collect import Job


@takes_job
def command(job: "Job") -> None:
    """Time candidates on the problems of each SOURCE, `general` by default.

    It measures first what matters most, stores results as they arrive, and resumes when run again.

    Example: mlgo collect resnet50 --budget 2m
    """
    from mlgo.cli.collecting import collect_aloud

    summaries = collect_aloud(job)
    if not any(summary.timed for summary in summaries):
        return
    train = ["mlgo", "train"]
    train += ["--store", str(job.store)] if job.store != options.STORE else []
    train += ["--setup", str(summaries[0].setup_id)] if len(summaries) > 1 else []
    train += ["--for", job.reader] if job.reader and job.reader != summaries[0].setup.reader else []
    next_step(shlex.join(train + ["--no-images"] * (not job.images)))
