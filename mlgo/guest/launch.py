"""One launch of an autotuned kernel, kept so that any config can be compiled, checked and timed on it."""

import contextvars
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.errors import OutOfResources, PTXASError

from .operands import Memory, Operands, difference, input_epsilon

CANNOT_RUN = OutOfResources, CompileTimeAssertionFailure, PTXASError  # which Triton's own tuning passes over

_RUNS = 5
_FLUSH_BYTES = 256 << 20  # more than any GPU's L2, as in Triton's own timer
_HEAD_START, _MOST_HEAD_START = 2**21, 2**25  # cycles of the GPU, for which it waits before the runs


@dataclass
class _Result:
    """What some configs agree on."""

    memories: dict[int, Memory]  # the storages that they changed
    configs: list[int] = field(default_factory=list)


class Launch:
    """Its configs are named by their places in `configs`."""

    def __init__(
        self, kernel: Any, configs: Sequence[Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        self._kernel, self.configs, self._grid = kernel, list(configs), kwargs["grid"]
        self._operands = Operands(args, {name: value for name, value in kwargs.items() if name != "grid"})
        self._gpu = next((device for device in self._operands.devices if device.type == "cuda"), None)
        self._context = contextvars.copy_context()  # which holds Triton's allocator
        self._grids: dict[int, Any] = {}
        self._written: list[int] = []
        self.errors: dict[int, Exception] = {}
        self.wrong: dict[int, str] = {}  # with the evidence

    def check(self) -> None:
        """Compile every config, and run each on fresh copies. The results that most agree on are right."""
        memories = self._operands.fresh()
        before = self._operands.fresh(written=())
        epsilon = input_epsilon(self._operands.dtypes, uses_tf32=self._compile(memories))
        results: list[_Result] = []
        unsteady: set[int] = set()  # storages in which one config differs from itself, such as a ticket's

        def differences(ours: dict[int, Memory], theirs: dict[int, Memory]) -> dict[int, str]:
            found = {
                place: difference(
                    ours.get(place, old), theirs.get(place, old), old, self._operands.dtypes[place], epsilon
                )
                for place, old in enumerate(before)
                if place not in unsteady and (place in ours or place in theirs)
            }
            return {place: words for place, words in found.items() if words}

        def agreeing(changed: dict[int, Memory]) -> _Result | None:
            return next((result for result in results if not differences(changed, result.memories)), None)

        for index in range(len(self.configs)):
            try:
                changed = self._changes(index, memories, before)
            except Exception as error:
                self.errors[index] = error.with_traceback(None)  # whose frames hold the copies
                continue
            same = agreeing(changed)
            if not same and len(results) == 1:
                again = self._changes(results[0].configs[0], memories, before)
                unsteady |= differences(again, results[0].memories).keys()
                same = agreeing(changed)
            if not same:
                results.append(same := _Result(changed))
            same.configs.append(index)
        self._written = sorted({place for result in results for place in result.memories})
        right = max(results, key=lambda result: len(result.configs), default=None)
        for result in results:
            if right and result is not right:
                words = next(iter(differences(result.memories, right.memories).values()), "they differ")
                others = f"{len(right.configs)} other config{'s' if len(right.configs) > 1 else ''}"
                self.wrong |= dict.fromkeys(result.configs, f"against the results of {others}, {words}")

    def memories(self) -> list[Memory]:
        return self._operands.fresh(self._written)

    def time_us(self, index: int, memories: Sequence[Memory]) -> float:
        """One config's time. With no GPU, as in the interpreter, the kernel's `do_bench` is the timer."""
        kernel, config = self._kernel, self.configs[index]
        self._operands.restore(memories, self._written)
        if self._gpu or kernel._do_bench is None:
            timer = _device_us if self._gpu else _host_us
            return float(self._in_context(lambda: timer(lambda: self._hooked(index, memories))))
        args, kwargs = self._operands.arguments(memories)
        kernel.nargs = dict(zip(kernel.arg_names, args, strict=False))
        bench, grid = type(kernel)._bench, self._grid_of(index)
        times_ms = self._in_context(lambda: bench(kernel, *args, config=config, grid=grid, **kwargs))
        return 1000 * float(times_ms[0] if isinstance(times_ms, Sequence) else times_ms)

    def _compile(self, memories: Sequence[Memory]) -> bool:
        """Compile on all cores, and say whether any config multiplies in TF32. Errors show at the launch."""
        if not self._gpu:
            return False
        function = self._kernel.fn
        while not hasattr(function, "device_caches") and hasattr(function, "fn"):
            function = function.fn
        if not hasattr(function, "device_caches"):  # the interpreter
            return False
        _ = function.cache_key, function.device_caches[self._gpu.index]  # which threads must not race to make

        def build(index: int, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
            with suppress(Exception):
                compiled = self._in_context(lambda: self._run(index, args, {**kwargs, "warmup": True}))
                return "tf32" in compiled.asm["ttir"]
            return False

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
            builds = []
            for index, config in enumerate(self.configs):
                args, kwargs = self._operands.arguments(memories)
                with suppress(Exception):
                    if config.pre_hook:  # which may set a descriptor's block shape
                        config.pre_hook(self._named(index, args, kwargs))
                    builds.append(threads.submit(build, index, args, kwargs))
            uses_tf32 = any([build.result() for build in builds])  # noqa: C419
        return uses_tf32 and torch.float32 in self._operands.dtypes

    def _changes(self, index: int, memories: Sequence[Memory], before: Sequence[Memory]) -> dict[int, Memory]:
        for memory, old in zip(memories, before, strict=True):
            memory.copy_(old)
        with self._hooked(index, memories) as run:
            run()
            pairs = enumerate(zip(memories, before, strict=True))
            return {place: memory.clone() for place, (memory, old) in pairs if not torch.equal(memory, old)}

    @contextmanager
    def _hooked(self, index: int, memories: Sequence[Memory]) -> Iterator[Callable[[], Any]]:
        """A run, between the hooks that Triton calls around a timed one."""
        kernel, config = self._kernel, self.configs[index]
        args, kwargs = self._operands.arguments(memories)
        named = self._named(index, args, kwargs)
        if config.pre_hook:
            config.pre_hook(named)
        kernel.pre_hook(named)
        try:
            yield lambda: self._run(index, args, kwargs)
        except Exception as error:
            kernel.post_hook(named, exception=error)
            raise
        kernel.post_hook(named, exception=None)

    def _named(self, index: int, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        positional = dict(zip(self._kernel.arg_names, args, strict=False))
        return {**positional, **kwargs, "grid": self._grid, **self.configs[index].all_kwargs()}

    def _run(self, index: int, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return self._kernel.fn.run(
            *args, grid=self._grid_of(index), **kwargs, **self.configs[index].all_kwargs()
        )

    def _grid_of(self, index: int) -> Any:
        """The grid that a config first had. The variables of a grid function move on as the program runs."""

        def grid(meta: Any) -> Any:
            if index not in self._grids:
                self._grids[index] = self._grid(meta)
            else:
                with suppress(Exception):  # it is still called, since it may fill a descriptor
                    self._grid(meta)
            return self._grids[index]

        return grid if callable(self._grid) else self._grid

    def _in_context(self, work: Callable[[], Any]) -> Any:
        """Do something in any thread as the program's own would."""
        with torch.cuda.device(self._gpu) if self._gpu else nullcontext():
            return self._context.copy().run(work)


def _host_us(hooked: Callable[[], Any]) -> float:
    with hooked() as run:
        started = time.perf_counter()
        run()
        return (time.perf_counter() - started) * 1e6


def _device_us(hooked: Callable[[], Any], head_start: int = _HEAD_START) -> float:
    """The median of some runs, each from a cold cache, as Triton's own timer has them. Hooks do not count."""
    flush = _flush_buffer(torch.cuda.current_device())
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_RUNS)]
    on_time = []
    torch.cuda._sleep(head_start)  # the GPU must stay behind the host, or a time would include the launch
    for start, end in events:
        with hooked() as run:
            flush.zero_()
            start.record()
            run()
            end.record()
            if not start.query():
                on_time.append((start, end))
    torch.cuda.synchronize()
    if len(on_time) <= _RUNS // 2 and head_start < _MOST_HEAD_START:
        return _device_us(hooked, 4 * head_start)
    return float(statistics.median(1000 * start.elapsed_time(end) for start, end in on_time or events))


@cache
def _flush_buffer(device: int) -> Any:
    return torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device=f"cuda:{device}")
