"""`mlgo collect`."""

import re
import shlex
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from mlgo.cli import options
from mlgo.cli.output import next_step


class Level(StrEnum):
    RAPID = "rapid"
    NORMAL = "normal"
    EXHAUSTIVE = "exhaustive"


_UNITS = {"ms": 0.001, "": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
_PART = r"(\d{1,9}(?:\.\d*)?|\.\d+) ?(ms|sec|s|min|m|h|$) ?"


def parse_seconds(text: str) -> float:
    spelt = text.strip().lower()
    seconds = sum(float(number) * _UNITS[unit] for number, unit in re.findall(_PART, spelt))
    if not (seconds and re.fullmatch(f"(?:{_PART})+", spelt)):
        raise BadParameter(f"{text!r} is not a length of time above zero, such as 90s, 5m or 1h30m")
    return seconds


LevelName = Annotated[Level, Option("--level", help="How many candidates: each level holds the one before.")]
Budget = Annotated[
    float | None,
    Option(
        "--budget",
        metavar="90s",
        parser=parse_seconds,
        help="Stop after this long: 90s, unless --level is exhaustive or --max-measurements is given.",
    ),
]
MaxMeasurements = Annotated[
    int | None, Option("--max-measurements", metavar="N", min=1, help="Measure this many new cells.")
]
RetryFailed = Annotated[bool, Option("--retry-failed", help="Measure again the cells that failed before.")]
Scheduler = Annotated[
    str | None, Option("--scheduler", metavar="ADDRESS", help="Measure on the workers of a Dask scheduler.")
]
ReplayTable = Annotated[
    Path | None, Option("--replay", metavar="TABLE", help="Reveal cells of a timing table; use no device.")
]
AclFolder = Annotated[
    str | None, Option("--acl", metavar="DIR", help="Time ACL's benchmark programs in this folder.")
]
Ssh = Annotated[str | None, Option("--ssh", metavar="HOST", help="Run ACL's programs on this host.")]
Adb = Annotated[str | None, Option("--adb", metavar="SERIAL", help="Run ACL's programs on this phone.")]


def command(
    sources: options.Sources = None,
    store: options.StorePath = options.STORE,
    device: options.DeviceName = None,
    level: LevelName = Level.NORMAL,
    budget: Budget = None,
    max_measurements: MaxMeasurements = None,
    seed: options.Seed = 0,
    no_images: options.NoImages = False,
    retry_failed: RetryFailed = False,
    scheduler: Scheduler = None,
    replay: ReplayTable = None,
    acl: AclFolder = None,
    ssh: Ssh = None,
    adb: Adb = None,
    dtypes: options.Dtypes = None,
    reader: options.For = None,
    ip: options.Ip = None,
    layout: options.LayoutName = options.Layout.NHWC,
    fast_math: options.FastMath = False,
    dims: options.Dims = None,
) -> None:
    """Time candidates on the problems of each SOURCE, `general` by default.

    It measures first what matters most, stores results as they arrive, and resumes when run again.

    Example: mlgo collect resnet50 --budget 2m
    """
    from mlgo.cli.collecting import collect_aloud
    from mlgo.collect.job import Job

    job = Job(
        store=store,
        sources=tuple(sources or ()),
        device=device,
        level=level.value,
        budget=budget,
        max_measurements=max_measurements,
        seed=seed,
        images=not no_images,
        retry_failed=retry_failed,
        scheduler=scheduler,
        replay=replay,
        acl=acl,
        ssh=ssh,
        adb=adb,
        dtypes=tuple(dtypes or ()),
        reader=reader and reader.value,
        ip=ip,
        layout=layout.value,
        fast_math=fast_math,
        dims=tuple(dims or ()),
    )
    summaries = collect_aloud(job)
    if not any(summary.timed for summary in summaries):
        return
    train = ["mlgo", "train"]
    train += ["--store", str(store)] if store != options.STORE else []
    train += ["--setup", str(summaries[0].setup_id)] if len(summaries) > 1 else []
    train += ["--for", reader] if reader and reader != summaries[0].setup.reader else []
    next_step(shlex.join(train + ["--no-images"] * no_images))
