"""Our kernels as a Bench: built in many worker processes, and timed in one."""

import time
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import lru_cache, partial
from itertools import islice
from typing import Any, NamedTuple

from mlgo.benches.base import (
    SLOWEST_FLOPS,
    TIMEOUTS,
    Bench,
    Cells,
    Costs,
    Description,
    DeviceLostError,
    Inspection,
    Offer,
    Request,
    Timeouts,
    by_heat,
)
from mlgo.benches.opencl.builds import Builds, device_worker, driver_worker
from mlgo.benches.worker import ProcessLostError, Worker
from mlgo.gemm.config import LEVELS, Candidate, Config, Level, config_obstacle
from mlgo.gemm.problem import DTYPES, ITEM_SIZE, Problem
from mlgo.opencl import space
from mlgo.opencl.device import Device
from mlgo.opencl.families import parse_launch, settle, team_of
from mlgo.opencl.families.launch import Team
from mlgo.opencl.layout import output_item_size
from mlgo.opencl.plan import (
    Plan,
    Unrunnable,
    Variant,
    buffer_obstacle,
    fit,
    make_plan,
    setup_of,
    variant_of,
)
from mlgo.opencl.space import rivals
from mlgo.options import BenchOptions
from mlgo.store.records import Cell, Failure, Fault, Timing

_PLANNING_S = 0.05  # at a stretch, if some are ready for the device
_PATIENCE = 5  # times the longest overhead seen, after which a cell or a build is overdue
_ELEMENTS_A_SECOND = 1e8  # of operands, that even a slow device allocates and fills
_GRACE_S = 1.0  # that a batch may run past the deadline
_FEWEST_OFFERED, _MOST_OFFERED = 16, 256  # cells; the timer takes as many as make a short batch
_LONE_TRIES = 2  # an earlier kernel may have done the harm, so a crash gets a second try in a new process

_PROBING_S = 60.0
_KEPT_PLANS = 1 << 14  # for heats, which time a cell again
_QUICK_LOAD_S = 0.1
_EXCHANGE_S = 0.0004  # a cell's share of planning a batch, sending it and reading its results
_SAMPLING_S = 0.02  # the timer gives a slow cell only so many samples
_SAMPLED_CELLS, _MOST_FORESEEN_CELLS = 300, 8000  # that are planned to find their builds

Planned = tuple[Plan, Variant]
Result = Timing | Failure | None
"""A cell's result; None if the deadline came first, which says nothing of the cell."""


class Ready(NamedTuple):
    request: Request
    plan: Plan
    variant: Variant
    binary: bytes
    lone_tries: int = 0  # after a fault it is timed alone, up to so many times


class Backlog:
    """The requests of one call, on their way to the timer: planned only as needed, and held until built.

    A heat waits for all its builds. Those that are built come first, so that a deadline does not find
    them waiting for others.
    """

    def __init__(
        self, requests: Sequence[Request], plan: Callable[[Request], Planned], builds: Builds, *, on_cpu: bool
    ) -> None:
        """A GPU is timed while the cores build. A CPU device is those cores, so there the two alternate."""
        self.ready: deque[Ready] = deque()
        self._plan, self._builds, self._alternate = plan, builds, on_cpu
        self._unplanned = deque(by_heat(requests))
        self._held: list[list[tuple[Request, Plan, Variant]]] = []
        self._unbuilt: dict[Variant, tuple[Request, Plan]] = {}  # with the first cell that needs each
        self._failed: list[Cell] = []

    def __bool__(self) -> bool:
        return bool(self.ready or self._unplanned or self._held or self._failed)

    def advance(self, count: int) -> None:
        """Make `count` requests ready, as far as that takes no waiting."""
        if finished := self._builds.finished(self._unbuilt):
            for variant in finished:
                del self._unbuilt[variant]
            held, self._held = self._held, []
            for heat in held:
                self._pass_on(heat)
        end = time.monotonic() + _PLANNING_S
        while self._unplanned and len(self.ready) < count and not (self.ready and time.monotonic() > end):
            self._admit(self._unplanned.popleft())

    def wait(self, deadline: float) -> None:
        """Wait for a build, if there is nothing else to do."""
        if self._unbuilt and not (self.ready or self._failed):
            wave = dict(islice(self._unbuilt.items(), self._builds.width if self._alternate else None))
            self._builds.start({variant: plan for variant, (_, plan) in wave.items()}, needed=True)
            self._builds.wait_for(wave, deadline, every=self._alternate)

    def failures(self) -> list[Cell]:
        """The cells that cannot be planned or built, each once."""
        failed, self._failed = self._failed, []
        return failed

    def stalls(self, overhead_s: float) -> Iterator[Cell]:
        """Give a stalled cell for each build that is overdue at the deadline."""
        for variant, (request, _) in self._unbuilt.items():
            if stall := request.stall(self._builds.running_s(variant), overhead_s):
                yield request.answered(stall)

    def _admit(self, requests: list[Request]) -> None:
        heat = []
        for request in requests:
            try:
                plan, variant = self._plan(request)
            except Unrunnable as reason:
                self._failed.append(request.answered(Failure(Fault.INVALID, str(reason))))
                continue
            heat.append((request, plan, variant))
            if variant not in self._unbuilt and self._builds.result(variant) is None:
                self._unbuilt[variant] = request, plan
                if not self._alternate:
                    self._builds.start({variant: plan}, needed=True)
        self._pass_on(heat)

    def _pass_on(self, heat: list[tuple[Request, Plan, Variant]]) -> None:
        if any(variant in self._unbuilt for _, _, variant in heat):
            self._held.append(heat)
            return
        for request, plan, variant in heat:
            built = self._builds.result(variant)
            assert built is not None
            if isinstance(built, Failure):
                self._failed.append(request.answered(built))
            else:
                self.ready.append(Ready(request, plan, variant, built))


class Batches:
    """The timer's process, seen from outside: batches go to it, and a fault in one is traced to its cell.

    One batch runs at a time. Its cells stay at the head of `ready` until they have a result.
    """

    def __init__(self, process: Worker, builds: Builds, timeouts: Timeouts) -> None:
        self.size = _FEWEST_OFFERED  # to offer next
        self._process, self._builds, self._timeouts = process, builds, timeouts
        self._longest_s = timeouts.overdue_s / _PATIENCE  # that a batch has taken beside its runs
        self._loaded: set[Variant] = set()  # whose binaries the process has
        self._running: list[Ready] = []

    @property
    def overhead_s(self) -> float:
        """The longest wait beside a cell's runs. A first launch may compile, as a build does."""
        return max(self._longest_s, self._builds.seconds)

    @property
    def running(self) -> bool:
        return bool(self._running)

    def start(self, ready: deque[Ready], deadline: float) -> None:
        if not ready or time.monotonic() >= deadline:
            return
        batch = list(islice(ready, 1 if ready[0].lone_tries else self.size))
        if not self._process.running:
            self._loaded.clear()
        binaries = {item.variant: item.binary for item in batch if item.variant not in self._loaded}
        trials = [(item.plan, item.variant, item.request.cutoff_us) for item in batch]
        self._process.send("time", trials, binaries)
        self._loaded.update(binaries)
        self._running = batch

    def finish(self, ready: deque[Ready], deadline: float) -> list[Cell]:
        """The cells that the running batch has settled. Any other that it reached will be timed alone."""
        alone, results = len(self._running) == 1, self._receive(deadline)
        cells, again = [], []
        for result in results:
            item = ready.popleft()
            if isinstance(result, Timing):
                cells.append(item.request.answered(result))
            elif not alone:
                again.append(item._replace(lone_tries=_LONE_TRIES))
            elif _harms(result) and (tries := (item.lone_tries or _LONE_TRIES) - 1):
                again.append(item._replace(lone_tries=tries))
            elif result:
                cells.append(item.request.answered(result))
        ready.extendleft(reversed(again))
        if not alone:
            self.size = min(max(2 * len(results), self.size * 3 // 4, _FEWEST_OFFERED), _MOST_OFFERED)
        return cells

    def abandon(self) -> None:
        """Discard the running batch, whose reply would otherwise be taken for the next one's."""
        if self._running:
            self._receive(time.monotonic())

    def _receive(self, deadline: float) -> Sequence[Result]:
        """The batch's results. If the process is lost, each cell has what the first would have had alone."""
        batch, self._running = self._running, []
        # Only a batch's first cell can be a long one, and the timer admits no more once loading is slow.
        request, started = batch[0].request, time.monotonic()
        filling_s = _elements(request.problem) / _ELEMENTS_A_SECOND
        limit_s = self._timeouts.cell_s + request.problem.flops / SLOWEST_FLOPS
        overdue_s = _PATIENCE * self.overhead_s + filling_s + request.slowest_s
        left_s = max(deadline - started, 0)
        if len(batch) > 1:  # leave time to find the one that hangs
            left_s = max(left_s / 2, left_s - _PATIENCE * self.overhead_s)
        allowed_s = min(limit_s, overdue_s, left_s + _GRACE_S)
        try:
            results: list[Result] = self._process.receive(allowed_s)
        except ProcessLostError as lost:
            cut_off = lost.failure.hung and allowed_s < limit_s
            result = request.stall(allowed_s, self.overhead_s + filling_s) if cut_off else lost.failure
            return [result] * len(batch)
        sampled_s = sum(sum(result.samples_us) for result in results if isinstance(result, Timing)) / 1e6
        self._longest_s = max(self._longest_s, time.monotonic() - started - filling_s - 2 * sampled_s)
        if any(map(_harms, results)):
            self._process.close()  # after an error, a driver may refuse all further work
        return results


def _harms(result: Result) -> bool:
    return isinstance(result, Failure) and result.fault in (Fault.CRASH, Fault.RUN)


def _elements(problem: Problem) -> int:
    m, n, k, b = problem.sizes
    return (m * k + k * n + m * n) * b


def matching_devices(device: str) -> list[str]:
    """The numbers of all the devices that `--device` selects."""
    with closing(driver_worker()) as worker:
        try:
            numbers = worker.call("matching_devices", device, timeout=_PROBING_S)
        except ProcessLostError as error:
            raise DeviceLostError(f"cannot list the OpenCL devices: {error}") from None
    return [str(number) for number in numbers]


class KernelBench(Bench):
    """mlgo's own kernels, on one OpenCL device. The runtime's tuner also asks it about launches."""

    def __init__(
        self, options: BenchOptions, threads: int | None = None, timeouts: Timeouts = TIMEOUTS
    ) -> None:
        """`threads` limits a CPU device."""
        self._timer = device_worker(options.device, threads)
        self._devices: dict[str, Device] = {}
        device = self.device("f32")
        self._images = not options.no_images
        self._builds = Builds(device, options.device, threads, timeouts.build_s)
        self._batches = Batches(self._timer, self._builds, timeouts)
        self._on_cpu = device.kind == "CPU"
        self._planned = lru_cache(_KEPT_PLANS)(self._plan_anew)
        self._variants: dict[Variant, Variant] = {}
        self._tried_kept = False
        self._seen: set[str] = set()  # candidates that have been built in some variant
        self._offers: dict[str, Offer] = {}
        setup = setup_of(device)
        self._description = Description(
            replace(setup, ip=options.ip or setup.ip),
            warnings=self._probe("skipped_platforms"),
            runs_any_shape=True,
        )

    def describe(self) -> Description:
        width, built = self._builds.width, frozenset(self._seen)
        costs = Costs(
            _EXCHANGE_S, self._builds.seconds / width, built, builders=width, sampling_s=_SAMPLING_S
        )
        return replace(self._description, costs=costs)

    def inspect(self, cells: Cells) -> dict[Problem, Inspection]:
        return {problem: self._inspect(problem, candidates) for problem, candidates in cells.items()}

    def prepare(self, problems: Sequence[Problem], candidates: Sequence[Candidate], until: float = 0) -> None:
        """Start on the builds, and wait for them `until` then."""
        if not problems:
            self._builds.rest()
            return
        if self._on_cpu:  # whose cores cannot build while they are timed
            return
        # A sample shows whether an earlier run has built them, and spares the rest from being planned now.
        for most_cells in _SAMPLED_CELLS, _MOST_FORESEEN_CELLS:
            some = problems[:: len(problems) * len(candidates) // most_cells + 1]
            if not (unbuilt := [v for candidate in candidates for v in self._build_ahead(some, candidate)]):
                return
        self._builds.wait_for(unbuilt, until, every=True)

    def measure(self, requests: Sequence[Request], deadline: float) -> Generator[Cell, None, None]:
        for dtype in {request.problem.dtype for request in requests}:
            self.device(dtype)  # now, since a probe cannot be sent while a batch runs
        backlog, batches = Backlog(requests, self._plan, self._builds, on_cpu=self._on_cpu), self._batches
        try:
            while batches.running or (backlog and time.monotonic() < deadline):
                if not batches.running:
                    backlog.advance(batches.size)
                    backlog.wait(deadline)
                    yield from backlog.failures()
                    batches.start(backlog.ready, deadline)
                    continue
                if not self._on_cpu:
                    backlog.advance(2 * batches.size)
                cells = batches.finish(backlog.ready, deadline)
                # A GPU times the next batch while the caller takes in this one. A failure may end the call.
                if not self._on_cpu and all(isinstance(cell.result, Timing) for cell in cells):
                    batches.start(backlog.ready, deadline)
                self._seen.update(cell.candidate for cell in cells)
                yield from cells
            yield from backlog.stalls(_PATIENCE * batches.overhead_s)
        finally:
            self._builds.drop_needed()
            batches.abandon()

    def close(self) -> None:
        self._builds.close()
        self._timer.close()

    def launches(self, problem: Problem, candidate: Candidate, level: Level) -> list[str]:
        """The ways to launch a cell that are worth tuning: the derived one, then the most promising."""
        plan, _ = self._plan(Request(problem, candidate))
        return [str(launch) for launch in (plan.launch, *rivals(plan, level))]

    def build_wait_s(self, request: Request) -> float:
        """How long this cell would wait for a build of its own; zero if it needs none."""
        with suppress(Unrunnable):
            if self._builds.result(self._plan(request)[1]) is None:
                return self._builds.seconds
        return 0.0

    def device(self, dtype: str) -> Device:
        if dtype not in self._devices:
            self._devices[dtype] = self._probe("device_for", dtype)
        return self._devices[dtype]

    def _inspect(self, problem: Problem, candidates: Sequence[Candidate]) -> Inspection:
        if obstacle := self._obstacle(problem):
            return Inspection(obstacle)
        offer = self._offer(problem.dtype)
        return Inspection(None, offer, offer.default, {c: self._form(problem, c) for c in candidates})

    def _offer(self, dtype: str) -> Offer:
        if dtype not in self._offers:
            configs = partial(space.candidates, self.device(dtype), dtype, images=self._images)
            levels = {level: list(map(Candidate, configs(level))) for level in LEVELS}
            self._offers[dtype] = Offer(levels["rapid"][0], levels)
        return self._offers[dtype]

    def _obstacle(self, problem: Problem) -> str | None:
        if problem.dtype not in DTYPES:
            return f"our kernels run only {', '.join(DTYPES)}: name one with --dtype, or yours with --bench"
        device, (m, n, k, b) = self.device(problem.dtype), problem.shape
        item, out_item = ITEM_SIZE[problem.dtype], output_item_size(problem.dtype)
        # An operand is held on the host, on the device and packed. A CPU or a Mali has one memory for all.
        need = (3 * (m + n) * k * item + m * n * out_item) * b
        if need > device.memory_bytes // 2:
            return f"it needs {need >> 20:,} MiB, over half of the device's {device.memory_bytes >> 20:,} MiB"
        return buffer_obstacle(device, max(m, n) * k * b, item) or buffer_obstacle(
            device, m * n * b, out_item
        )

    def _form(self, problem: Problem, candidate: Candidate) -> Hashable:
        if not candidate.config or config_obstacle(candidate.config, problem.dtype):
            return candidate
        device = self.device(problem.dtype)
        config = settle(device, problem, candidate.config)
        if team_of(device, problem, config) is not Team.WORK_ITEM:
            return config  # which is never clamped
        fields = vars(config := fit(config, problem)) | {
            # A block that is alone in its row has nothing to interleave with.
            "interleave_lhs": config.interleave_lhs and config.v0 > 1,
            "interleave_rhs": config.interleave_rhs and config.h0 > 1,
        }
        return tuple(fields.values())

    def _probe(self, method: str, *arguments: object) -> Any:
        try:
            return self._timer.call(method, *arguments, timeout=_PROBING_S)
        except ProcessLostError as error:
            raise DeviceLostError(f"cannot probe the device: {error}") from None

    def _build_ahead(self, problems: Sequence[Problem], candidate: Candidate) -> list[Variant]:
        """Start the builds of one candidate, and return the variants that are not built yet."""
        plans = {}
        for problem in problems:
            with suppress(Unrunnable):
                plan, variant = self._plan(Request(problem, candidate))
                plans[variant] = plan
        if not self._tried_kept and (binary := next(filter(None, map(self._builds.kept, plans)), None)):
            self._try_kept(binary)
        unbuilt = {variant: plan for variant, plan in plans.items() if self._builds.result(variant) is None}
        self._builds.start(unbuilt, needed=False)
        return list(unbuilt)

    def _try_kept(self, binary: bytes) -> None:
        """See whether kept binaries load quickly. NVIDIA compiles one again if its own cache has lost it."""
        self._tried_kept = True
        self._builds.trusts_kept = self._probe("load", binary) < _QUICK_LOAD_S

    def _plan(self, request: Request) -> Planned:
        return self._planned(request.problem, request.candidate, request.launch)

    def _plan_anew(self, problem: Problem, candidate: Candidate, launch: str | None) -> Planned:
        device, config = self.device(problem.dtype), _config(candidate)
        plan = make_plan(device, problem, config, parse_launch(launch) if launch else None)
        variant = variant_of(plan)
        return plan, self._variants.setdefault(variant, variant)  # one object, which a batch pickles once


def _config(candidate: Candidate) -> Config:
    if not candidate.config:
        raise Unrunnable("our kernels run only configs, and this label is not one")
    return candidate.config
