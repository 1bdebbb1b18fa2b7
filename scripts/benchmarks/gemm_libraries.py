"""One pass of a network in each library that bench_gemm.py compares, behind the same two clocks.

A network is its GEMMs in a row. Every layer has weights of its own, and the layers of one shape share
their input and output. Operands are random, and stay on the device.
"""

import ctypes
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array, to_device

import mlgo
from mlgo.opencl.commands import INPUT_TYPES
from mlgo.opencl.context import Context
from mlgo.opencl.timer import Gate

Call = Callable[[], object]
Layers = Sequence[mlgo.Problem]
Pointer, Size = ctypes.c_void_p, ctypes.c_size_t
ZERO_POINT = 128


@dataclass
class Entrant:
    device_us: Callable[[], float]  # of a pass that is already queued
    wall_us: Callable[[], float]  # of a pass from a Python loop


def wall_us(calls: Sequence[Call], finish: Call) -> float:
    finish()
    start = time.perf_counter()
    for call in calls:
        call()
    finish()
    return (time.perf_counter() - start) * 1e6


@lru_cache(maxsize=32)
def operands(problem: mlgo.Problem) -> tuple[np.ndarray, np.ndarray]:
    (m, n, k, b), rng = problem.shape, np.random.default_rng(0)
    block = rng.integers(0, 256, 100_003) if problem.dtype == "qasymm8" else rng.standard_normal(100_003)
    block, batch = block.astype(INPUT_TYPES[problem.dtype]), (b,) * (b > 1)
    return np.resize(block, (*batch, m, k)), np.resize(block[::-1], (*batch, k, n))


def check(problem: mlgo.Problem, product: np.ndarray) -> None:
    """The last row of the last batch, loosely: the tests hold the kernels to their bounds."""
    (m, n, k, b), zero = problem.shape, ZERO_POINT * (problem.dtype == "qasymm8")
    a, weights = operands(problem)
    expected = (a.reshape(b, m, k)[-1, -1] - np.float32(zero)) @ (
        weights.reshape(b, k, n)[-1] - np.float32(zero)
    )
    error = np.abs(product.reshape(b, m, n)[-1, -1] - expected).max()
    assert error <= 0.02 * np.abs(expected).max(), f"{problem} is off by {error}"


class OpenCL:
    def __init__(self, device: cl.Device) -> None:
        self.context = Context.on(device)
        self.queue, self._gate = self.context.queue, Gate(self.context)
        self._mark = cl.Kernel(self.context.build("kernel void mark() {}"), "mark")

    def bound(self, predictor: mlgo.Predictor, layers: Layers) -> Entrant:
        return self.entrant([run for run, *_ in self._bind(predictor, layers)])

    def ours(self, predictor: mlgo.Predictor, layers: Layers) -> dict[str, Entrant]:
        bound, repacking, called = [], [], []
        for problem, (run, a, weights) in zip(layers, self._bind(predictor, layers), strict=True):
            bound.append(run)
            called.append(partial(predictor.matmul, a, weights, out=run.out))
            if problem.b > 1:  # as attention is, whose right operand is new in each pass
                repacking.append(predictor.bind(a, self._operand(operands(problem)[1]), out=run.out))
            else:
                repacking.append(run)
        entrants = {"mlgo, bind": self.entrant(bound), "mlgo, matmul": self.entrant(called)}
        return entrants | {"mlgo, bind, packing attention": self.entrant(repacking)}

    def first_bind_ms(self, predictor: mlgo.Predictor, problem: mlgo.Problem) -> float:
        a, b = map(self._operand, operands(problem))
        weights = predictor.prepare(b)
        return wall_us([partial(predictor.bind, a, weights)], self.queue.finish) / 1000

    def clblast(self, layers: Layers) -> dict[str, Entrant]:
        try:
            library = ctypes.CDLL("libclblast.so.1")
        except OSError:
            return {}
        arrays = {p: [to_device(self.queue, values) for values in operands(p)] for p in dict.fromkeys(layers)}
        outs = {p: Array(self.queue, p.b * p.m * p.n, np.float32) for p in arrays}

        def sgemm(problem: mlgo.Problem, *matrices: Array) -> None:
            m, n, k, b = problem.shape
            a, weights, out = (
                [Pointer(array.data.int_ptr), Size(0), Size(columns), *[Size(rows * columns)] * (b > 1)]
                for array, (rows, columns) in zip(matrices, ((m, k), (k, n), (m, n)), strict=True)
            )
            routine = library.CLBlastSgemmStridedBatched if b > 1 else library.CLBlastSgemm
            sizes = 101, 111, 111, Size(m), Size(n), Size(k)  # row-major, and neither transposed
            rest = *[Size(b)] * (b > 1), ctypes.byref(Pointer(self.queue.int_ptr)), None
            assert not routine(*sizes, ctypes.c_float(1), *a, *weights, ctypes.c_float(0), *out, *rest)

        calls = [partial(sgemm, p, arrays[p][0], arrays[p][1].copy(), outs[p]) for p in layers]
        return {"CLBlast, untuned": self.entrant(calls)}

    def entrant(self, calls: Sequence[Call]) -> Entrant:
        wall = partial(wall_us, calls, self.queue.finish)
        on_cpu = self.context.device.kind == "CPU"  # where a gate would take a core
        return Entrant(wall if on_cpu else partial(self._gated_us, calls), wall)

    def _bind(self, predictor: mlgo.Predictor, layers: Layers) -> list[tuple[Any, Any, Any]]:
        """Each layer's bound product, which is checked, and its operands."""
        arrays = {p: [self._operand(values) for values in operands(p)] for p in dict.fromkeys(layers)}
        outs = {problem: predictor.matmul(*pair) for problem, pair in arrays.items()}
        prepared = [(arrays[p][0], predictor.prepare(arrays[p][1])) for p in layers]
        runs = [predictor.bind(*pair, out=outs[p]) for p, pair in zip(layers, prepared, strict=True)]
        for problem, run in dict(zip(layers, runs, strict=True)).items():
            run.out.set(np.zeros(run.out.shape, run.out.dtype))
            check(problem, run().get())
        return [(run, *pair) for run, pair in zip(runs, prepared, strict=True)]

    def _gated_us(self, calls: Sequence[Call]) -> float:
        gate, results = self._gate.burst([*calls, partial(self._mark, self.queue, (1,), (1,))])
        self.queue.finish()
        return (results[-1].profile.start - gate.profile.end) * self.context.tick_ns / 1000

    def _operand(self, values: np.ndarray) -> Any:
        array = to_device(self.queue, values)
        return mlgo.Quantized(array, 1.0, ZERO_POINT) if values.dtype == np.uint8 else array


def cublas(layers: Layers) -> dict[str, Entrant]:
    """Through PyTorch: as queued calls like the rest, and replayed from a CUDA graph, which OpenCL lacks."""
    try:
        import torch
    except ImportError:
        return {}
    if not torch.cuda.is_available():
        return {}
    torch.backends.cuda.matmul.allow_tf32 = False

    def load(problem: mlgo.Problem) -> tuple[Any, ...]:
        a, weights = (torch.from_numpy(values).cuda() for values in operands(problem))
        if problem.dtype != "qasymm8":
            return torch.matmul, a, weights, a @ weights
        if problem.b > 1:  # PyTorch has no batched int8 product
            return torch.matmul, a.half(), weights.half(), a.half() @ weights.half()
        # Its int8 product needs over 16 rows, and N and K in eights.
        m, n, k = max(problem.m, 17), -(-problem.n // 8) * 8, -(-problem.k // 8) * 8
        a, weights = (torch.randint(-128, 128, s, dtype=torch.int8, device="cuda") for s in ((m, k), (k, n)))
        return torch._int_mm, a, weights, torch.empty(m, n, dtype=torch.int32, device="cuda")

    def bound(transposed: bool) -> list[Call]:
        return [
            partial(multiply, a, weights.mT.contiguous().mT if transposed else weights.clone(), out=out)
            for multiply, a, weights, out in map(loaded.get, layers)
        ]

    def gated_us(calls: Sequence[Call]) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(100_000 * (len(calls) + 4))
        start.record()
        for call in calls:
            call()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1000

    def entrant(calls: Sequence[Call]) -> Entrant:
        return Entrant(partial(gated_us, calls), partial(wall_us, calls, torch.cuda.synchronize))

    loaded = {problem: load(problem) for problem in dict.fromkeys(layers)}
    in_int8 = layers[0].dtype == "qasymm8"  # whose quick kernels take only transposed weights
    calls, graph = bound(transposed=in_int8), torch.cuda.CUDAGraph()
    gated_us(calls)
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    entrants = {"cuBLAS": entrant(calls), "cuBLAS, graph": entrant([graph.replay])}
    return entrants if in_int8 else entrants | {"cuBLAS, weights transposed": entrant(bound(transposed=True))}


def openblas(layers: Layers) -> dict[str, Entrant]:
    outs = {problem: np.matmul(*operands(problem)) for problem in dict.fromkeys(layers)}
    calls = [partial(np.matmul, operands(p)[0], operands(p)[1].copy(), out=outs[p]) for p in layers]

    def clock() -> float:
        calls[0]()  # wakes its threads
        time_us = wall_us(calls, lambda: None)
        time.sleep(0.15)  # they spin for a while, which would slow the next entrant
        return time_us

    return {"OpenBLAS": Entrant(clock, clock)}
