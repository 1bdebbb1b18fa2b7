"""`mlgo collect` without the command line: from its flags to a summary for each setup."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from mlgo.acl.advice import naming
from mlgo.benches.opening import Recipe
from mlgo.benches.replay import open_replay
from mlgo.collect.collector import collect
from mlgo.collect.farm.cluster import DaskCluster, LocalCluster
from mlgo.collect.farm.fleet import Fleet
from mlgo.collect.farm.workers import run_farm
from mlgo.collect.summary import OnProgress, Summary
from mlgo.errors import MlgoError
from mlgo.files import require_writable
from mlgo.gemm.problem import Problem
from mlgo.shapes.sources import load_workload
from mlgo.tables.dtypes import parse_dtype
from mlgo.timings.bench import Bench, Level
from mlgo.timings.records import Usage
from mlgo.timings.setup import Setup
from mlgo.timings.store import Store

DEFAULT_BUDGET_S = 90.0

Say = Callable[[str], None]


@dataclass(frozen=True, slots=True, kw_only=True)
class Job:
    """One field a flag."""

    store: Path
    sources: tuple[str, ...] = ()
    device: str | None = None
    level: Level = "normal"
    budget: float | None = None  # in seconds; None for the default
    max_measurements: int | None = None
    seed: int = 0
    images: bool = True
    retry_failed: bool = False
    scheduler: str | None = None
    replay: Path | None = None
    acl: str | None = None
    ssh: str | None = None
    adb: str | None = None
    dtypes: tuple[str, ...] = ()
    reader: str | None = None
    ip: str | None = None
    layout: str = "nhwc"
    fast_math: bool = False
    dims: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for one, other in ("replay", "acl"), ("replay", "device"), ("acl", "device"), ("ssh", "adb"):
            if getattr(self, one) and getattr(self, other):
                raise MlgoError(f"--{one} and --{other} each say what to measure on: give one of them")
        if (self.ssh or self.adb) and not self.acl:
            flag = "--ssh" if self.ssh else "--adb"
            raise MlgoError(f"{flag} runs ACL's programs on another device: name their folder with --acl DIR")


def run_job(job: Job, *, say: Say, progress: OnProgress | None = None) -> list[Summary]:
    """`say` gets the lines that a user should see before measuring starts."""
    started = time.monotonic()
    require_writable(job.store)
    recipe = Recipe(
        device=job.device,
        acl=job.acl,
        ssh=job.ssh,
        adb=job.adb,
        reader=job.reader,
        ip=job.ip,
        images=job.images,
    )
    recorded: list[Problem] = []
    if job.replay:
        replay, remarks = open_replay(job.replay, ip=job.ip, reader=job.reader, images=job.images)
        recipe, recorded = replace(recipe, replay=replay), replay.problems
        for remark in remarks:
            say(remark)
    budget = job.budget
    if budget is None and job.level != "exhaustive" and job.max_measurements is None:
        budget = DEFAULT_BUDGET_S

    def collect_on(bench: Bench | Fleet) -> Summary:
        problems, background = _problems(job, bench.setup, recorded, say)
        if isinstance(bench, Fleet):
            bench.expect([*problems, *background], job.level)
        with Store(job.store, write=True) as store:
            _introduce(job, bench.setup, store, len(problems), say)
            # Starting up counts, but must not leave a short budget with nothing.
            left = budget and max(budget - (time.monotonic() - started), min(budget, 1))
            return collect(
                bench,
                store,
                problems,
                level=job.level,
                budget=left,
                max_measurements=job.max_measurements,
                seed=job.seed,
                retry_failed=job.retry_failed,
                progress=progress,
                background=background,
            )

    devices = [] if job.scheduler else recipe.local_devices()
    if job.scheduler or len(devices) > 1:
        cluster = DaskCluster(job.scheduler) if job.scheduler else LocalCluster(devices)
        with closing(cluster):
            return run_farm(cluster, recipe, collect_on, say)
    with closing(recipe.open()) as bench:
        return [collect_on(bench)]


def _problems(
    job: Job, setup: Setup, recorded: list[Problem], say: Say
) -> tuple[dict[Problem, Usage], dict[Problem, Usage]]:
    """Those asked for, and those that ACL will apply the trees to all the same."""
    if job.replay and not job.sources:
        dtypes = set(map(parse_dtype, job.dtypes))
        if not (problems := {p: Usage() for p in recorded if not dtypes or p.dtype in dtypes}):
            raise MlgoError(f"{job.replay} has no cell that --dtype, --for and --no-images allow")
        return problems, {}
    reader, ip = job.reader or setup.reader, job.ip or setup.ip
    workload = load_workload(
        job.sources or ["general"],
        dtypes=job.dtypes,
        reader=reader,
        ip=ip,
        layout=job.layout,
        fast_math=job.fast_math,
        dims=job.dims,
    )
    for line in workload.assumed if job.sources else ():
        say(line)
    if job.sources and workload.left_out:
        say(f"Layers left out: {len(workload.left_out)} (`mlgo shapes` says which, and why).")
    if reader != "acl" or job.replay:
        return workload.problems, {}
    types = sorted({problem.dtype for problem in workload.problems})
    return workload.problems, load_workload(["general"], dtypes=types, reader=reader, ip=ip).problems


def _introduce(job: Job, setup: Setup, store: Store, problems: int, say: Say) -> None:
    say(f"Collecting {problems:,} problem{'s' * (problems != 1)} on {setup}.")
    if not job.replay and (job.reader or setup.reader) == "acl":
        for line in naming(setup.device, job.ip):
            say(line)
    others = store.setups()
    if others and setup not in others.values():
        number, nearest = min(reversed(others.items()), key=lambda other: len(setup.differences(other[1])))
        say(
            f"This is a new setup in {job.store}, and shares no timing with setup {number}: it has "
            f"{'; '.join(setup.differences(nearest))}. Other commands choose with --setup."
        )
