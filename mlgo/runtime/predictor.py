"""The predictor: a config for any problem, and the products that run with it."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

from mlgo.errors import MlgoError, warn
from mlgo.files import StrPath
from mlgo.gemm.problem import Problem
from mlgo.runtime import forks
from mlgo.runtime.chooser import ConfigChooser, Report
from mlgo.runtime.device import LazyDevice
from mlgo.runtime.policy import Budget, TuningLevel, TuningPolicy
from mlgo.runtime.sources import Choice, Sources

if TYPE_CHECKING:
    import pyopencl as cl

    from mlgo.runtime.matmul import Bound, Engine
    from mlgo.runtime.quantized import Output
    from mlgo.runtime.stream import Weights


_ARM_LEVELS = ("none", "rapid", "normal", "exhaustive")  # by number
_BACKENDS = ("GpuAcc", "GpuFsa")
_PATHS = {"TuningFile": "tuning_file", "MLGOTuningFilePath": "file"}


Activation = Literal["relu", "relu6", "gelu", "silu"]


class Options(NamedTuple):
    """The keywords that `matmul` and `bind` share."""

    bias: Any
    activation: Activation | None
    out: Any
    output: Any
    name: str


class Predictor:
    """Chooses and runs GEMMs on one device. Threads may share it. docs/python.md has every option.

    An answer is `measured` if the tuning file has it, else from a `tree` of `file` that covers the
    shape, else `tuned` now and saved. With no time to tune, it is a tree's or a `neighbour`'s all the
    same, or the `default`. Before it first runs a covered shape that was not measured, `matmul` times the
    trees' shortlist. Given none of `tuning_level`, `budget` and `tuning_file`, it tunes for at most 30 s in
    all.
    """

    def __init__(
        self,
        file: StrPath | None = None,
        *,
        device: str | int | None = None,
        ip: str | None = None,
        strict: bool = False,
        tuning_level: TuningLevel = "auto",
        budget: Budget = "auto",
        tuning_file: StrPath | None = None,
        miss_file: StrPath | None = None,
        num_threads: int = -1,
        convert_to_uint8: bool = False,
        memory_pool: bool = True,
        reuse_weights: bool = True,
        profiling: bool = False,
    ) -> None:
        policy = TuningPolicy(tuning_level, budget, has_tuning_file=tuning_file is not None)
        if ip is None:
            forks.refuse_inherited_driver()
        self._engine_options = convert_to_uint8, memory_pool, reuse_weights, profiling
        self._engine: Engine | None = None
        self._lock = threading.Lock()
        self._device = LazyDevice(device, num_threads)
        sources = Sources(self._device, file, ip, tuning_file, tuning=policy.tunes, strict=strict)
        self._chooser = ConfigChooser(
            self._device, sources, policy, miss_file, strict=strict, as_uint8=convert_to_uint8
        )
        forks.on_fork(self._forked)

    @classmethod
    def from_backend_options(cls, options: Mapping[str, object], **keywords: Any) -> Self:
        """A predictor from the options of Arm NN's `GpuAcc` or `GpuFsa` back end, and any of our own."""
        return cls(**(_translate(options) | keywords))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def predict(self, problem: Problem) -> Choice:
        return self._chooser.predict(problem)

    def matmul(
        self,
        a: Any,
        b: Any,
        *,
        bias: Any = None,
        activation: Activation | None = None,
        out: Any = None,
        output: Output = None,
        name: str = "",
    ) -> Any:
        """`activation(a @ b + bias)` in one kernel, written to `out` if that is given.

        Operands are numpy or pyopencl arrays, or `Quantized`; `b` may be weights from `prepare`. A quantised
        product is int32, unless `output` is `np.float32` or the (scale, zero_point) of bytes. `name` labels
        the call in a profile.
        """
        options = Options(bias, activation, out, output, name)
        return (self._engine or self._start()).matmul(a, b, options, self._chooser.choose)

    def bind(
        self,
        a: Any,
        b: Any,
        *,
        bias: Any = None,
        activation: Activation | None = None,
        out: Any = None,
        output: Output = None,
        name: str = "",
    ) -> Bound:
        """Like `matmul`, but returns a call that only enqueues. `a` and `out` are pyopencl arrays."""
        options = Options(bias, activation, out, output, name)
        return (self._engine or self._start()).bind(a, b, options, self._chooser.choose)

    def prepare(self, b: Any) -> Weights:
        """A copy of `b` on the device, for `matmul` to pack once for each layout that it needs."""
        return (self._engine or self._start()).prepare(b)

    def warm_up(self, problems: Iterable[Problem], *, queue: cl.CommandQueue | None = None) -> None:
        """Tune if tuning is on, and then build, so that `matmul` does not pause on these problems.

        Give the `queue` of your pyopencl operands, if any, since each context has its own builds.
        """
        engine = self._engine or self._start()
        import pyopencl as cl

        if isinstance(problems, Problem):
            raise TypeError("warm_up takes several problems: put this one in a list")
        if queue is not None and not isinstance(queue, cl.CommandQueue):
            raise TypeError(f"queue is {queue!r:.60}, not a pyopencl.CommandQueue")
        wanted = list(dict.fromkeys(map(self._chooser.runnable, problems)))
        with _bar("mlgo: tuning") as report:
            self._chooser.plan(wanted, report)
        with _bar("mlgo: building") as report:
            for done, problem in enumerate(wanted):
                report(done / len(wanted))
                engine.warm_up(problem, self._chooser.choose(problem), queue)

    def load(self, path: StrPath) -> None:
        """Merge another tuning file in. With tuning off, it lasts only as long as this predictor."""
        self._chooser.load(path)

    def save(self, path: StrPath) -> None:
        """Write a copy of the tuning file, to ship with an application."""
        self._chooser.save(path)

    def write_profile(self, path: StrPath) -> None:
        """Write every `matmul` so far, in the layout of Arm NN's profiling details."""
        if not (profile := (self._engine or self._start()).profile):
            raise MlgoError("there is no profile: make the Predictor with profiling=True")
        profile.write(path)

    def close(self) -> None:
        """End the tuner's processes. The last predictor on a device frees its programs and buffers."""
        self._chooser.close()
        with self._lock:
            if engine := self._engine:
                self._engine = None
                engine.close()

    def _start(self) -> Engine:
        forks.claim_driver()
        from mlgo.runtime.matmul import Engine

        with self._lock:
            self._chooser.require_open()
            self._engine = self._engine or Engine(self._device.cl_device, *self._engine_options)
            return self._engine

    def _forked(self) -> None:
        """Drop the engine, so that every call that needs it goes to `_start`, which refuses."""
        if self._engine:
            forks.abandon(self._engine)
        self._engine, self._lock = None, threading.Lock()


def _translate(options: Mapping[str, object]) -> dict[str, Any]:
    """Our keywords for a back end's options, bare or under its name. A bad one is warned of and left out."""
    keywords: dict[str, Any] = {"tuning_level": _ARM_LEVELS[0]}  # Arm NN's default
    pending = list(options.items())
    for name, value in pending:
        if name in _BACKENDS and isinstance(value, Mapping):
            pending += value.items()
        elif name == "TuningLevel":
            if type(value) is int and 0 <= value < len(_ARM_LEVELS):
                keywords["tuning_level"] = _ARM_LEVELS[value]
            else:
                warn(f"TuningLevel is {value!r}, not 0, 1, 2 or 3, so tuning is off")
        elif name in _PATHS:
            if not isinstance(value, str | os.PathLike):
                warn(f"{name} is {value!r}, not a path, so it is ignored")
            elif value:  # Arm NN spells "no file" as an empty path
                keywords[_PATHS[name]] = value
        elif name == "KernelProfilingEnabled":
            if isinstance(value, bool):
                keywords["profiling"] = value
            else:
                warn(f"KernelProfilingEnabled is {value!r}, not True or False, so profiling is off")
        else:
            warn(f"{name!r} is not TuningLevel, {', '.join(_PATHS)} or KernelProfilingEnabled: ignored")
    return keywords


@contextmanager
def _bar(title: str) -> Iterator[Report]:
    """A progress bar, if standard error is a terminal."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress

    # Few redraws, since they take a core from a CPU device while it is timed.
    console, on_terminal = Console(stderr=True), bool(sys.stdout and sys.stdout.isatty())
    with Progress(console=console, transient=True, refresh_per_second=2, redirect_stdout=on_terminal) as bars:
        task = bars.add_task(title, total=1)
        yield lambda done: bars.update(task, completed=done)
