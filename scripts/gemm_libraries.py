"""The libraries that bench_gemm.py compares, each behind the same two clocks.

`burst_us` is the device's time for one call among many that are already queued. `python_us` is the wall
time for one call in a Python loop. Operands are random, and stay on the device.
"""

import ctypes
import ctypes.util
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

import mlgo
from mlgo.opencl.driver.context import Context
from mlgo.opencl.driver.operator import INPUT_TYPES, Gemm
from mlgo.opencl.plan.plan import Plan
from mlgo.opencl.timing.gate import Gate

Call = Callable[[], object]
Pointer, Size = ctypes.c_void_p, ctypes.c_size_t


@dataclass
class Entrant:
    burst_us: Callable[[int], float]
    python_us: Callable[[int], float] | None = None


def wall_us(call: Call, finish: Call, count: int) -> float:
    finish()
    start = time.perf_counter()
    for _ in range(count):
        call()
    finish()
    return (time.perf_counter() - start) / count * 1e6


def operands(problem: mlgo.Problem) -> tuple[np.ndarray, np.ndarray]:
    (m, n, k, b), rng = problem.shape, np.random.default_rng(0)
    block = rng.integers(0, 256, 100_003) if problem.dtype == "qasymm8" else rng.standard_normal(100_003)
    block = block.astype(INPUT_TYPES[problem.dtype])
    return np.resize(block, (b, m, k)), np.resize(block[::-1], (b, k, n))


class OpenCL:
    """Our kernels and CLBlast. Neither asks for an event in a burst, as cuBLAS does not: each costs 2 us."""

    def __init__(self, context: Context) -> None:
        self.context, self.queue, self._gate = context, context.queue, Gate(context)
        self._plain_queue = cl.CommandQueue(context.cl)
        self._mark = cl.Kernel(context.build("kernel void mark() {}"), "mark")
        self._allocate = partial(cl.Buffer, context.cl, cl.mem_flags.READ_WRITE)
        loaded = (line.split()[-1] for line in open("/proc/self/maps") if "libOpenCL" in line)  # noqa: SIM115
        self._enqueue = ctypes.CDLL(next(loaded)).clEnqueueNDRangeKernel
        try:
            self._clblast = ctypes.CDLL("libclblast.so.1")
        except OSError:
            self._clblast = None

    def load(self, problem: mlgo.Problem) -> None:
        self._problem, self._packings = problem, {}
        self._a, self._b = (cl.array.to_device(self._plain_queue, x) for x in operands(problem))
        self._out = self._allocate(problem.m * problem.n * problem.b * 4)

    def ours(self, plan: Plan, predictor: mlgo.Predictor | None = None) -> Entrant:
        """The right operand is packed beforehand, as constant weights are."""
        gemm = Gemm(self.context, plan)
        if (packed := self._packings.get(plan.rhs)) is None:
            packed = self._packings[plan.rhs] = gemm.pack_rhs(self.queue, self._b.data, self._allocate)
        scratch = self._allocate(plan.lhs.values * plan.problem.b * 4) if plan.lhs.packed else None
        launches = [
            (Pointer(gemm.kernels[name].cl.int_ptr), 3, None, *((Size * 3)(*s) for s in gemm.sizes[name]))
            for name in ["pack_lhs"] * plan.lhs.packed + ["multiply"]
        ]

        def call() -> None:
            for launch in launches:
                assert not self._enqueue(Pointer(self.queue.int_ptr), *launch, 0, None, None)

        def burst_us(count: int) -> float:
            gemm.run(self.queue, self._a.data, packed, self._out, lambda _: scratch)  # sets the arguments
            return self._burst_us(call, count)

        if predictor is None:
            return Entrant(burst_us)
        quantized = plan.problem.dtype == "qasymm8"
        a, b = (mlgo.Quantized(x, 1.0, 128) if quantized else x for x in (self._a, self._b))
        matmul = partial(predictor.matmul, a, predictor.prepare(b))
        return Entrant(burst_us, partial(wall_us, matmul, self._plain_queue.finish))

    def clblast(self) -> Entrant | None:
        if not (library := self._clblast):
            return None
        m, n, k, b = self._problem.shape

        def matrix(array: Array | cl.Buffer, rows: int, columns: int) -> list[object]:
            pointer = Pointer(getattr(array, "data", array).int_ptr)
            return [pointer, Size(0), Size(columns), *[Size(rows * columns)] * (b > 1)]

        arguments = [101, 111, 111, Size(m), Size(n), Size(k), ctypes.c_float(1)]  # row-major, not transposed
        arguments += [*matrix(self._a, m, k), *matrix(self._b, k, n), ctypes.c_float(0)]
        arguments += [
            *matrix(self._out, m, n),
            *[Size(b)] * (b > 1),
            ctypes.byref(Pointer(self.queue.int_ptr)),
        ]
        routine = library.CLBlastSgemmStridedBatched if b > 1 else library.CLBlastSgemm

        def call() -> None:
            assert not routine(*arguments, None)

        return Entrant(partial(self._burst_us, call), partial(wall_us, call, self.queue.finish))

    def _burst_us(self, call: Call, count: int) -> float:
        if self.context.device.kind == "CPU":  # where a gate would take a core
            return wall_us(call, self.queue.finish, count)
        calls = itertools.cycle([call] * count + [partial(self._mark, self.queue, (1,), (1,))])
        gate, results = self._gate.burst(lambda: next(calls)(), count + 1)
        return (results[-1].profile.start - gate.profile.end) / count / 1000


def cublas(problem: mlgo.Problem) -> dict[str, Entrant]:
    """Through PyTorch: as queued calls like the rest, and replayed from a CUDA graph, which OpenCL lacks."""
    try:
        import torch
    except ImportError:
        return {}
    if not torch.cuda.is_available():
        return {}
    torch.backends.cuda.matmul.allow_tf32 = False
    a, b = (torch.from_numpy(x).cuda().squeeze(0) for x in operands(problem))
    call = partial(torch.matmul, a, b, out=a @ b)
    graphs: dict[int, torch.cuda.CUDAGraph] = {}

    def gated_us(calls: list[Call], count: int) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(100_000 * (len(calls) + 4))
        start.record()
        for each in calls:
            each()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / count * 1000

    def graph_us(count: int) -> float:
        if count not in graphs:
            graphs[count] = torch.cuda.CUDAGraph()
            with torch.cuda.stream(torch.cuda.Stream()):
                graphs[count].capture_begin()
                for _ in range(count):
                    call()
                graphs[count].capture_end()
        return gated_us([graphs[count].replay], count)

    queued = Entrant(
        lambda count: gated_us([call] * count, count), partial(wall_us, call, torch.cuda.synchronize)
    )
    return {"cuBLAS": queued, "cuBLAS, graph": Entrant(graph_us)}


def openblas(problem: mlgo.Problem, *, shares_cores: bool) -> Entrant:
    a, b = operands(problem)
    call = partial(np.matmul, a, b, out=a @ b)

    def clock(count: int) -> float:
        if problem.flops < 1e10:
            call()  # wakes its threads
        time_us = wall_us(call, lambda: None, count if shares_cores else min(count, 5))
        time.sleep(0.15 * shares_cores)  # they spin for a while, which would slow the next entrant
        return time_us

    return Entrant(clock)
