"""A bench file as a Bench. The file is not trusted, so it runs in a worker process."""

import ast
import math
import os
import platform
import re
import sys
import tempfile
import time
from collections import defaultdict, deque
from collections.abc import Generator, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, median, median_low
from typing import Any

from mlgo.benches.base import (
    SLOWEST_FLOPS,
    TIMEOUTS,
    USUAL_RUNS,
    Bench,
    Cells,
    Costs,
    Description,
    DeviceLostError,
    Inspection,
    Offer,
    Request,
    Timeouts,
)
from mlgo.benches.worker import ProcessLostError, Worker
from mlgo.errors import FormatError, MlgoError
from mlgo.files import read_file
from mlgo.gemm.config import LEVELS, Candidate
from mlgo.gemm.expression import NEVER
from mlgo.gemm.ip import device_ip
from mlgo.gemm.keys import SIZES
from mlgo.gemm.problem import Problem
from mlgo.options import BUDGET_S, BenchOptions
from mlgo.store.records import Cell, Failure, Fault, Rule, Rules, Skip, Timing
from mlgo.store.setup import BENCH_FILE, Setup
from mlgo.text import printable

_STARTING_S = 1.0  # for Python, before the file's own time begins
_FINISHING_S = 0.5
_PATIENCE = 5  # times the longest call so far, beside its runs
_LONGEST_RUN_S = 60.0  # a run may take this long, plus its arithmetic at `SLOWEST_FLOPS`
_GRACE_S = 1.0  # that a call may run past the deadline
_MOST_HANGS = 3  # of a candidate that has never answered; each costs the whole wait
_MOST_CALLS, _QUICK_S = 3, 0.002  # a cell that is quicker than this gets them all
_REPEATS = 3  # a call that lasts this many times its answer has repeated the run by itself
_REMEMBERED = 32  # cells, by which the next are priced
_CELLS_A_CALL = 20_000  # that `valid` is asked about at once
_MOST_BYTES = 16 << 20


@dataclass(frozen=True, slots=True)
class Declarations:
    """What a bench file declares."""

    labels: Sequence[str]
    keys: tuple[str, ...]
    device: str | None
    has_valid: bool


@dataclass(frozen=True, slots=True)
class Raised:
    """An error of `measure`."""

    failure: Failure
    is_slip: bool  # of a kind that Python raises and a device does not, such as a NameError


class FileBench(Bench):
    """A user's own kernels. Every level holds all the candidates, and `valid` says which have a form."""

    def __init__(self, path: Path, options: BenchOptions, timeouts: Timeouts = TIMEOUTS) -> None:
        self._path = Path(os.path.abspath(path))  # since the file may change its folder
        self._timeouts = timeouts
        self._import_s = max(getattr(options, "budget", None) or BUDGET_S, timeouts.import_s)
        self._text = read_file(self._path, limit=_MOST_BYTES)
        self._stack = tempfile.NamedTemporaryFile(prefix="mlgo-")  # noqa: SIM115
        self._worker = Worker(
            "mlgo.benches.bench_file.service",
            "your code",
            {"PYTHONUNBUFFERED": "1"},
            on_output=_echo if options.verbose else None,
        )
        self._declared = declared = self._import()
        self._columns = {Candidate(label): column for column, label in enumerate(declared.labels)}
        self._validity: dict[Problem, bytes] = {}
        self._rules: dict[frozenset[Problem], Rules] = {}
        self._warm: set[str] = set()  # the candidates that this process has been asked for
        self._worked: set[str] = set()
        self._hangs: dict[str, list[float]] = defaultdict(list)  # how long each was waited for
        self._witness: Request | None = None  # the quickest cell that has worked
        self._witness_s, self._longest_s = math.inf, 0.0
        self._cells_s: deque[float] = deque(maxlen=_REMEMBERED)
        self._builds_s: deque[float] = deque(maxlen=_REMEMBERED)

        device = declared.device or _processor()
        ip = options.ip or device_ip(device.lower())  # in lower case, so that no Mali gets ACL's name
        unnamed = f"{path.name} sets no `device`, so its timings are filed under this CPU's name."
        own_keys = "" if declared.keys == SIZES else f", by {','.join(declared.keys)}"
        self._description = Description(
            Setup(BENCH_FILE, printable(path.name + own_keys), "", device, "", ip),
            keys=declared.keys,
            remarks=[] if declared.device else [unnamed],
            ranked=False,
            is_users=True,
            samples_are_runs=False,  # since `measure` may run any number of times
        )
        self._offer = Offer(next(iter(self._columns)), dict.fromkeys(LEVELS, tuple(self._columns)))

    def describe(self) -> Description:
        costs = Costs(median(self._cells_s or [0]), fmean(self._builds_s or [0]), frozenset(self._warm))
        return replace(self._description, costs=costs)

    def inspect(self, cells: Cells) -> dict[Problem, Inspection]:
        self._ask_valid(cells)
        return {problem: self._inspect(problem, candidates) for problem, candidates in cells.items()}

    def rules(self, problems: Sequence[Problem]) -> Rules:
        labels, asked = self._declared.labels, frozenset(problems)
        if not self._declared.has_valid:
            return tuple(map(Rule, labels))
        if asked not in self._rules:
            self._import_again_if_lost()
            try:
                self._rules[asked] = self._ask("rules", sorted(asked), labels, timeout=self._import_s)
            except ProcessLostError as lost:
                gap = f"on values that were not measured, {lost}"
                self._rules[asked] = tuple(Rule(label, NEVER, gap) for label in labels)
        return self._rules[asked]

    def measure(self, requests: Sequence[Request], deadline: float) -> Generator[Cell, None, None]:
        self._ask_valid(dict.fromkeys(request.problem for request in requests))
        for request in requests:
            if not (result := self._result(request, deadline)):
                return
            yield request.answered(result)

    def close(self) -> None:
        self._end_process()
        self._stack.close()

    def _inspect(self, problem: Problem, candidates: Sequence[Candidate]) -> Inspection:
        """The baseline is the first valid candidate, as a caller with no tree would take."""
        if not (baseline := next((c for c in self._columns if self._is_valid(problem, c)), None)):
            return Inspection(f"`valid` in {self._path.name} turns down every candidate", self._offer)
        forms = {candidate: candidate for candidate in candidates if self._is_valid(problem, candidate)}
        return Inspection(None, self._offer, baseline, forms)

    def _is_valid(self, problem: Problem, candidate: Candidate) -> bool:
        if candidate not in self._columns:
            return False
        return not self._declared.has_valid or bool(self._validity[problem][self._columns[candidate]])

    def _ask_valid(self, problems: Iterable[Problem]) -> None:
        new = [problem for problem in problems if self._declared.has_valid and problem not in self._validity]
        size = _CELLS_A_CALL // len(self._columns)
        for page in (new[start : start + size] for start in range(0, len(new), size)):
            self._import_again_if_lost()
            try:
                rows = self._ask("valid", page, self._declared.labels, timeout=self._import_s)
            except ProcessLostError as lost:
                raise MlgoError(f"{lost}, while `valid` was asked") from None
            self._validity.update(zip(page, rows, strict=True))

    def _ask(self, method: str, *arguments: object, timeout: float) -> Any:
        """Call the worker. If it is lost, the error names the line that `faulthandler` last saw."""
        try:
            return self._worker.call(method, *arguments, timeout=timeout)
        except ProcessLostError as lost:
            stack = Path(self._stack.name).read_text(errors="replace")
            line = re.search(rf'File "{re.escape(str(self._path))}", line (\d+)', stack)
            place = f"{self._path.name}, line {line[1]}" if line else self._path.name
            raise ProcessLostError(lost.failure.fault, printable(f"{place}: {lost}")) from None

    def _import(self) -> Declarations:
        limit_s = self._import_s
        try:
            declared: Declarations = self._ask(
                "open", self._path, self._stack.name, limit_s, timeout=limit_s + _STARTING_S
            )
        except ProcessLostError as lost:
            advice = ". If it needs longer, give a larger --budget" if lost.failure.hung else ""
            raise MlgoError(f"{lost}, while it was imported{advice}") from None
        return declared

    def _import_again_if_lost(self) -> None:
        """Replace a process that was lost, unless the file has been edited meanwhile."""
        if self._worker.running:
            return
        try:
            text, declared = self._path.read_bytes(), self._import()
        except (MlgoError, OSError) as error:
            raise DeviceLostError(f"{self._path.name} could not be imported again: {error}") from None
        self._warm.clear()
        if text != self._text or set(self._columns) - set(declared.labels):
            self._end_process()
            raise DeviceLostError(
                f"{self._path.name} has changed since this run began, so its times would not be "
                "comparable: run the command again"
            )

    def _end_process(self) -> None:
        if self._worker.running:
            with suppress(ProcessLostError, MlgoError):
                self._worker.call("finish", timeout=_FINISHING_S)
        self._worker.close()

    def _result(self, request: Request, deadline: float) -> Timing | Failure | None:
        """A cell's result; None if the deadline came first, which says nothing of the cell."""
        candidate = request.candidate
        if not self._is_valid(request.problem, candidate):
            why = f"{self._path.name} does not list it, or `valid` turns it down"
            return Failure(Fault.INVALID, why, Skip.RULED_OUT)
        if len(self._hangs[candidate]) >= _MOST_HANGS and candidate not in self._worked:
            return Failure(
                Fault.STALLED,
                f"not run: it hung on each of the {_MOST_HANGS} problems tried",
                Skip.WOULD_TIME_OUT,
            )
        # An earlier cell may have done the harm, so a fault gets a second try, alone in a new process.
        while time.monotonic() < deadline:
            self._import_again_if_lost()
            alone, result = not self._warm, self._time(request, deadline)
            if isinstance(result, Raised):
                if not (harmless := self._still_works(result, deadline)):
                    self._end_process()
                if harmless or alone:
                    return result.failure
            elif alone or not isinstance(result, Failure) or result.fault not in (Fault.RUN, Fault.CRASH):
                return result
        return None

    def _still_works(self, raised: Raised, deadline: float) -> bool:
        """Whether the process has survived an error. After some, such as CUDA's, every later call fails."""
        if not self._witness:
            return raised.is_slip
        with suppress(ProcessLostError):
            return isinstance(self._call(self._witness, self._allowed_s(self._witness, deadline)), float)
        return False

    def _time(self, request: Request, deadline: float) -> Timing | Failure | Raised | None:
        """The middle one of up to three calls. A slow cell gets two, or one if that was surely warm."""
        is_first = request.candidate not in self._warm
        times_us: list[float] = []
        calls_s: list[float] = []
        while len(times_us) < _MOST_CALLS:
            allowed_s = self._allowed_s(request, deadline)
            started = time.monotonic()
            try:
                answer = self._call(request, allowed_s)
            except ProcessLostError as lost:
                return self._stall(request, allowed_s, lost.failure) if lost.failure.hung else lost.failure
            if not isinstance(answer, float):
                return answer
            times_us.append(answer)
            calls_s.append(time.monotonic() - started)
            repeated = not is_first and calls_s[0] > _REPEATS * times_us[0] / 1e6
            if sum(calls_s) > _QUICK_S and (len(calls_s) > 1 or repeated):
                break
        time_us = median_low(times_us)
        self._note(request, time_us / 1e6, calls_s, is_first)
        return Timing(time_us, (time_us,))

    def _call(self, request: Request, allowed_s: float) -> float | Raised | Failure:
        self._warm.add(request.candidate)
        answer: float | Raised | Failure = self._ask(
            "measure", request.problem, str(request.candidate), timeout=allowed_s
        )
        return answer

    def _allowed_s(self, request: Request, deadline: float) -> float:
        """How long one call is waited for."""
        left_s, patience_s = max(deadline - time.monotonic(), 0), self._patience_s(request)
        hangs_s = self._hangs[request.candidate]
        if request.candidate not in self._worked and max(hangs_s, default=0) < self._timeouts.build_s:
            # A compile looks like a hang, so its first try must leave time for the other candidates.
            spare_s = left_s if hangs_s else left_s / 2
            patience_s = max(patience_s, min(self._timeouts.build_s, spare_s))
        return min(patience_s, left_s + _GRACE_S)

    def _patience_s(self, request: Request) -> float:
        run_s = min(request.slowest_s, _LONGEST_RUN_S + request.problem.work / SLOWEST_FLOPS)
        return max(self._timeouts.overdue_s, _PATIENCE * self._longest_s) + run_s

    def _stall(self, request: Request, waited_s: float, failure: Failure) -> Failure | None:
        if waited_s < self._patience_s(request):
            return None
        self._hangs[request.candidate].append(waited_s)
        return Failure(Fault.STALLED, failure.detail)

    def _note(self, request: Request, run_s: float, calls_s: Sequence[float], is_first: bool) -> None:
        """Learn from a cell that worked what the next will cost."""
        self._worked.add(request.candidate)
        self._longest_s = max(self._longest_s, max(calls_s) - run_s)
        if calls_s[-1] < self._witness_s:
            self._witness, self._witness_s = request, calls_s[-1]
        build_s = max(calls_s[0] - calls_s[-1], 0) if is_first else 0
        if is_first:
            self._builds_s.append(build_s)
        self._cells_s.append(max(sum(calls_s) - build_s - USUAL_RUNS * run_s, 0))


def parse(path: Path) -> ast.Module:
    try:
        content = read_file(path, limit=_MOST_BYTES)
        compile(content, path, "exec", dont_inherit=True)  # which finds more mistakes than parsing does
        return ast.parse(content, path)
    except SyntaxError as error:
        place = f"{path.name}, line {error.lineno}" if error.lineno else path.name
        raise FormatError(f"{place}: {type(error).__name__}: {error.msg}") from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise FormatError(f"{path.name} cannot be read as Python: {error or 'it nests too deep'}") from None


def _echo(printed: str) -> None:
    sys.stderr.write(printable(printed.expandtabs()))


def _processor() -> str:
    """The CPU's name. The host's would change with every start of a container, and across a farm."""
    with suppress(OSError):
        if model := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return " ".join(model[1].split())
    return f"{platform.system()} {platform.machine()}"
