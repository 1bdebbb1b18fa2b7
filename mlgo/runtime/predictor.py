"""The predictor: a config for any problem, from the first source that has one."""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, Literal, Self, cast

from mlgo.errors import MlgoError, warn
from mlgo.files import StrPath, require_writable
from mlgo.gemm.config import Config, from_label
from mlgo.gemm.problem import Problem
from mlgo.runtime.choice import Choice
from mlgo.runtime.lazy_device import LazyDevice
from mlgo.runtime.trees import Trees, load_trees

if TYPE_CHECKING:
    from mlgo.options import Level
    from mlgo.runtime.matmul.engine import Engine
    from mlgo.runtime.matmul.weights import Weights
    from mlgo.runtime.tuning_file import TuningFile
    from mlgo.timings.searches import SearchResult

TuningLevel = Literal["none", "rapid", "normal", "exhaustive"]
LEVELS: tuple[TuningLevel, ...] = ("none", "rapid", "normal", "exhaustive")
_REMEMBERED = 4096  # answers


class Predictor:
    """Chooses and runs GEMMs on one device. Threads may share it. docs/python.md has every option.

    An answer is `measured` if the tuning file has it, else from a `tree` of `file` that covers the
    shape, else `tuned` now and saved. With tuning off, it is the tree's all the same, or the `default`.
    """

    def __init__(
        self,
        file: StrPath | None = None,
        *,
        device: str | int | None = None,
        ip: str | None = None,
        strict: bool = False,
        tuning_level: TuningLevel = "exhaustive",
        budget: float | None = 30,
        tuning_file: StrPath | None = None,
        miss_file: StrPath | None = None,
        num_threads: int = -1,
        convert_to_uint8: bool = False,
        memory_pool: bool = True,
        reuse_weights: bool = True,
        profiling: bool = False,
    ) -> None:
        if tuning_level not in LEVELS:
            raise ValueError(f"tuning_level is {tuning_level!r}, not one of {', '.join(LEVELS)}")
        if budget is not None and not budget > 0:
            raise ValueError(f"budget is {budget!r}, but must be seconds above zero, or None for no limit")
        self._level, self._budget = tuning_level, math.inf if budget is None else budget
        self._as_uint8, self._engine_options = convert_to_uint8, (memory_pool, reuse_weights, profiling)
        self._device = LazyDevice(device, num_threads)
        self._offline = ip is not None and tuning_level == "none" and tuning_file is None
        self._lock, self._closed, self._strict = threading.RLock(), False, strict
        self._answers: dict[Problem, Choice] = {}
        self._outcomes: dict[Problem, SearchResult] = {}
        self._engine: Engine | None = None

        self._trees = Trees("no .mlgo file was given", {}, {})
        if file is not None:
            name = self._device.setup.ip if ip is None else ip
            try:
                self._trees = load_trees(file, name, warn)
            except MlgoError as error:
                if strict:
                    raise
                warn(f"going on without trees: {error}")
                self._trees = Trees(str(error).rstrip("."), {}, {})
        self._tuning_path = tuning_file
        if not self._offline:
            self._recall()
        for remark in self._trees.other_drivers(self._device.setup) if self._device.found else ():
            warn(remark)
        self._misses = None
        if miss_file is not None:
            from mlgo.runtime.misses import MissFile

            self._misses = MissFile(miss_file)

    @classmethod
    def from_backend_options(cls, options: Mapping[str, object], **keywords: Any) -> Self:
        """From the options of Arm NN's `GpuAcc` or `GpuFsa` back end, and any of our own `keywords`."""
        from mlgo.runtime.backend_options import translate

        return cls(**(translate(options, LEVELS, warn) | keywords))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def predict(self, problem: Problem) -> Choice:
        if choice := self._answers.get(problem):
            return choice
        problem.require_runnable()
        self._require_open()
        if self._as_uint8 and problem.dtype != "qasymm8":
            return self.predict(Problem(*problem.shape[:3], b=problem.b, dtype="qasymm8"))
        choice = self._decide(problem)
        if len(self._answers) >= _REMEMBERED:
            self._answers.clear()
        if choice.source != "tuned":  # from now on it is `measured`
            self._answers[problem] = choice
        return choice

    def matmul(self, a: Any, b: Any, *, output: tuple[float, int] | None = None, name: str = "") -> Any:
        """`a @ b`, for numpy or pyopencl arrays, `Quantized` operands, or weights from `prepare` as `b`.

        A quantised product is int32, or uint8 if `output` gives its (scale, zero_point). `name` labels
        the call in a profile.
        """
        return (self._engine or self._start()).matmul(a, b, output, name, self.predict)

    def prepare(self, b: Any) -> Weights:
        """A copy of `b` on the device, for `matmul` to pack once for each layout that it needs."""
        return (self._engine or self._start()).prepare(b)

    def load(self, path: StrPath) -> None:
        """Merge another tuning file in. With tuning off, it lasts only as long as this predictor."""
        with self._lock:
            self._require_open()
            self._tuning_file.load(path)
            self._recall()

    def save(self, path: StrPath) -> None:
        """Write a copy of the tuning file, to ship with an application."""
        with self._lock:
            self._require_open()
            self._tuning_file.save(path)

    def write_profile(self, path: StrPath) -> None:
        """Write every `matmul` so far, in the layout of Arm NN's profiling details."""
        if not (profile := (self._engine or self._start()).profile):
            raise MlgoError("there is no profile: make the Predictor with profiling=True")
        profile.write(path)

    def close(self) -> None:
        """End the tuner's processes. The last predictor on a device frees its programs and buffers."""
        with self._lock:
            self._closed = True
            self._answers.clear()
            if engine := self._engine:
                self._engine = None
                engine.close()
            self._device.close()
            if "_tuning_file" in vars(self):
                self._tuning_file.close()

    def _decide(self, problem: Problem) -> Choice:
        if self._outcomes and (outcome := self._outcomes.get(problem)):
            return self._remembered(outcome, "measured")
        config, miss = self._trees.ask(problem)
        if (
            config
            and config.export_cl_image
            and not self._offline
            and (why := self._device.obstacle(problem, config))
        ):
            config, miss = None, f"{self._trees.name} gives {config}, which cannot run here: {why}"
        if config and not miss:
            return _covered(config, self._trees.name)
        with self._lock:
            self._require_open()
            reason = f"{miss}, and tuning is off: collect this shape, or choose a tuning_level"
            try:
                if self._level != "none":
                    return self._answers.get(problem) or self._tune(problem, miss)
            except MlgoError as error:
                if self._strict:
                    raise
                warn(reason := f"{miss}, and tuning failed: {error}")
            if self._misses:
                self._misses.add(problem)
        if config:
            return Choice(config, "tree", reason, miss=miss)
        return Choice(
            self._device.default(problem.dtype, offline=self._offline), "default", reason, miss=miss
        )

    def _tune(self, problem: Problem, miss: str) -> Choice:
        deadline = time.monotonic() + self._budget
        self._recall()  # another thread or process may have tuned it meanwhile
        if outcome := self._outcomes.get(problem):
            return self._remembered(outcome, "measured")

        from mlgo.runtime.tuner import ProblemTuner, log

        limit = "with no limit" if math.isinf(deadline) else f"for up to {self._budget:g} s"
        log.warning("mlgo: tuning %s at level %s %s, because %s", problem, self._level, limit, miss)
        with self._tuning_file.open_to_write() as store:
            outcome = ProblemTuner(self._device.bench, store, problem, cast("Level", self._level)).run(
                deadline
            )
        self._outcomes[problem] = outcome
        return self._remembered(outcome, "tuned", f"{miss}, so it was tuned: ")

    def _remembered(
        self, outcome: SearchResult, source: Literal["measured", "tuned"], why: str = ""
    ) -> Choice:
        ending = "ran to its end" if outcome.complete else "was ended by its budget"
        reason = (
            f"{why}it took {outcome.time_us:.4g} us in a search at level {outcome.level} that {ending}, "
            f"kept in {self._tuning_file.name}"
        )
        return Choice(cast(Config, from_label(outcome.candidate)), source, reason, launch=outcome.launch)

    def _recall(self) -> None:
        if self._tuning_file.exists():
            self._outcomes = self._tuning_file.outcomes(
                self._device.setup, warn if self._tuning_path else _ignore
            )
            self._answers = {
                p: choice for p, choice in self._answers.copy().items() if p not in self._outcomes
            }

    @cached_property
    def _tuning_file(self) -> TuningFile:
        from mlgo.runtime.tuning_file import TuningFile

        path, tuning = self._tuning_path, self._level != "none"
        if path is None:
            cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
            return TuningFile(os.path.join(cache, "mlgo", "tuning.db"), writable=tuning)
        if tuning:
            require_writable(path)
        elif not os.path.exists(path):
            warn(f"the tuning file {path} is missing, and tuning is off, so nothing is `measured`")
        return TuningFile(path, writable=tuning)

    def _start(self) -> Engine:
        from mlgo.runtime.matmul.engine import Engine

        with self._lock:
            self._require_open()
            self._engine = self._engine or Engine(
                self._device.cl_device, self._as_uint8, *self._engine_options
            )
            return self._engine

    def _require_open(self) -> None:
        if self._closed:
            raise MlgoError("this Predictor is closed")


@lru_cache(maxsize=1024)
def _covered(config: Config, file: str) -> Choice:
    return Choice(config, "tree", f"the trees in {file} cover this shape")


def _ignore(_: str) -> None:
    """The file in the user's cache holds every device's results, so a stranger there is no news."""
