"""The flags that `collect` and `tune` share, which together make a `Job`."""

import inspect
import re
from collections.abc import Callable
from enum import StrEnum
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import BadParameter, Option

from mlgo.cli import options

if TYPE_CHECKING:
    from mlgo.workflows.collect import Job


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


def _job(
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
) -> "Job":
    from mlgo.workflows.collect import Job

    return Job(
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


def takes_job(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the flags of `_job` in place of the command's first parameter, which gets their job."""
    flags = inspect.signature(_job).parameters
    parameters = [*flags.values(), *list(inspect.signature(command).parameters.values())[1:]]

    @wraps(command)
    def run(**arguments: Any) -> None:
        command(_job(**{flag: arguments.pop(flag) for flag in flags}), **arguments)

    del run.__wrapped__
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
