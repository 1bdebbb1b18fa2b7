"""The device that a predictor serves. No driver is loaded until one of these questions needs it."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

from mlgo.cores import usable_cores
from mlgo.gemm.config import Config
from mlgo.gemm.problem import Problem
from mlgo.runtime import forks
from mlgo.timings.setup import Setup

if TYPE_CHECKING:
    import pyopencl as cl

    from mlgo.opencl.plan.device import Device
    from mlgo.runtime.idle_bench import IdleBench


class LazyDevice:
    def __init__(self, wanted: str | int | None, num_threads: int) -> None:
        if not isinstance(num_threads, int) or num_threads < -1:
            raise ValueError(f"num_threads is {num_threads!r}, but must be -1, 0 or a count of threads")
        self._wanted = None if wanted is None else str(wanted)
        self._threads = None if num_threads == -1 else num_threads or usable_cores()
        self._gpu_defaults: dict[str, Config] = {}
        forks.on_fork(self._forked)

    @property
    def found(self) -> bool:
        return "_described" in vars(self)

    @cached_property
    def cl_device(self) -> cl.Device:
        forks.claim_driver()
        from mlgo.opencl.driver.discovery import find_device

        return find_device(self._wanted, self._threads)

    @cached_property
    def setup(self) -> Setup:
        from mlgo.opencl.plan.variant import setup_of

        return setup_of(self._described)

    @cached_property
    def bench(self) -> IdleBench:
        forks.claim_driver()
        from mlgo.runtime.idle_bench import IdleBench

        return IdleBench(self._wanted, self._threads)

    def default(self, dtype: str, *, offline: bool) -> Config:
        from mlgo.opencl.plan.space import default

        if offline or self._described.kind == "CPU":
            return default(dtype, None if offline else self._described)
        if dtype not in self._gpu_defaults:  # which depend on whether a probe finds matrix units
            from mlgo.runtime.matmul.stream import shared_context

            self._gpu_defaults[dtype] = default(dtype, shared_context(self.cl_device).device_for(dtype))
        return self._gpu_defaults[dtype]

    def obstacle(self, problem: Problem, config: Config) -> str | None:
        from mlgo.opencl.plan.plan import Unrunnable, make_plan

        try:
            make_plan(self._described, problem, config)
        except Unrunnable as reason:
            return str(reason)
        return None

    def close_bench(self) -> None:
        if "bench" in vars(self):
            self.bench.close()

    def _forked(self) -> None:
        """What is known of the device stays, but its handle and its bench are the parent's."""
        for name in {"cl_device", "bench"} & vars(self).keys():
            forks.abandon(vars(self).pop(name))

    @cached_property
    def _described(self) -> Device:
        from mlgo.opencl.driver.discovery import describe

        return describe(self.cl_device)
