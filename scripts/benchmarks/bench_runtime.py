"""What the runtime costs: answers, start-up, a call's overhead, epilogues, memory and pauses.

python scripts/benchmarks/bench_runtime.py heuristics.mlgo
"""

import argparse
import compileall
import ctypes
import gc
import random
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import bench_pauses
import numpy as np
import pyopencl as cl
from bench_gemm import layers_of
from gemm_libraries import OpenCL, operands
from pyopencl.array import Array, to_device

import mlgo
from mlgo.opencl.context import Context
from mlgo.opencl.discovery import find_device
from mlgo.trees.dotmlgo import read_forests

PARTS = ["answers", "start-up", "overhead", "epilogues", "memory", "pauses"]
ACTIVATIONS = ("relu", "relu6", "gelu", "silu")


def row(what: str, figure: float, unit: str, target: str) -> None:
    print(f"{what:56}{figure:9.2f} {unit:4} target: {target}", flush=True)


def answers(predictor: mlgo.Predictor) -> None:
    draw = partial(random.Random(0).randint, 8, 3000)
    rounds = []
    for _ in range(7):
        problems = [mlgo.Problem(draw(), draw(), draw()) for _ in range(3000)]
        start = time.perf_counter()
        choices = list(map(predictor.predict, problems))
        rounds.append((time.perf_counter() - start) / len(problems))
        assert all(choice.source == "tree" for choice in choices)
    row("a new problem, from a tree", min(rounds) * 1e6, "us", "10")
    again = partial(predictor.predict, mlgo.Problem(*problems[-1].shape[:3]))
    row("a repeated problem", min(timeit.repeat(again, number=100_000)) * 10, "us", "2")


def start_up(file: str, ip: str) -> None:
    compileall.compile_dir(Path(mlgo.__file__).parent, quiet=1)  # as installing does
    script = (
        "import sys, mlgo\n"
        f"mlgo.Predictor({file!r}, ip={ip!r}, tuning_level='none').predict(mlgo.Problem(9, 9, 9))\n"
        "assert not {'numpy', 'pandas', 'sklearn', 'pyopencl'} & set(sys.modules)"
    )
    commands = (
        ["-c", "pass"],
        ["-c", script],
        ["-m", "mlgo", "predict", file, "9", "9", "9"],
        ["-m", "mlgo", "--help"],
    )
    run = partial(subprocess.run, check=True, capture_output=True)
    rounds = [
        [timeit.timeit(partial(run, [sys.executable, *c]), number=1) for c in commands] for _ in range(15)
    ]
    bare, first, predict, help_ = map(min, zip(*rounds, strict=True))
    row("import, load and first answer, over a bare Python", (first - bare) * 1e3, "ms", "100")
    row("mlgo predict", predict, "s", "0.3")
    row("mlgo --help", help_, "s", "0.3")


def driver_loop() -> ctypes.CDLL:
    """A C loop around the driver's enqueue, so that no Python is counted in its time."""
    source = """typedef int Enqueue(void *, void *, int, void *, void *, void *, int, void *, void *);
        int repeat(Enqueue *enqueue, int count, void *queue, void *kernel, int axes, void *offset, void *grid,
                   void *group) {
            int status = 0;
            while (count--) status |= enqueue(queue, kernel, axes, offset, grid, group, 0, 0, 0);
            return status;
        }"""
    with tempfile.TemporaryDirectory() as folder:
        command = ["cc", "-O2", "-shared", "-fPIC", "-x", "c", "-", "-o", f"{folder}/loop.so"]
        subprocess.run(command, input=source.encode(), check=True)
        return ctypes.CDLL(f"{folder}/loop.so")


def overhead(predictor: mlgo.Predictor, context: Context) -> None:
    queue, count = cl.CommandQueue(context.cl), 100
    a, b, out = (to_device(queue, np.ones((64, 64), np.float32)) for _ in range(3))
    weights = predictor.prepare(b)
    run = predictor.bind(a, weights, out=out)
    loop = driver_loop()

    def by_the_driver() -> None:
        for step in run._steps:  # the driver's function and its arguments
            assert not loop.repeat(step.func, count, *step.args[:6])

    def enqueue_us(calls: Callable[[], object]) -> float:
        """The calls wait behind an event, so a CPU device takes no core from them."""
        cl.enqueue_marker(queue, wait_for=[hold := cl.UserEvent(context.cl)])
        start = time.perf_counter()
        calls()
        seconds = time.perf_counter() - start
        hold.set_status(cl.command_execution_status.COMPLETE)
        queue.finish()
        return seconds / count * 1e6

    for what, call, target in (
        ("a bound call", run, "1.5"),
        ("matmul on prepared weights", partial(predictor.matmul, a, weights), "none"),
        ("matmul on two arrays", partial(predictor.matmul, a, b), "none"),
    ):
        call()
        both = partial(timeit.Timer(call).timeit, count), by_the_driver
        ours, theirs = map(min, zip(*(map(enqueue_us, both) for _ in range(50)), strict=True))
        row(f"{what}, over the driver's {theirs:.1f} us", ours - theirs, "us", target)


def epilogues(predictor: mlgo.Predictor, opencl: OpenCL, dtype: str) -> None:
    """Each network's layers with a bias and an activation, beside the same layers bare."""
    on_cpu = opencl.context.device.kind == "CPU"
    for network in ("resnet50", "bert-base"):
        passes: dict[str, list[Callable[[], object]]] = {name: [] for name in ("bare", *ACTIVATIONS)}
        for problem in layers_of(network, dtype):
            a, b = operands(problem)
            a, weights, bias = to_device(opencl.queue, a), predictor.prepare(b), b.ravel()[: problem.n]
            passes["bare"].append(bare := predictor.bind(a, weights))
            for name in ACTIVATIONS:
                passes[name].append(predictor.bind(a, weights, bias=bias, activation=name, out=bare.out))
        entrants = {name: opencl.entrant(calls) for name, calls in passes.items()}
        rounds = [{name: e.device_us() for name, e in entrants.items()} for _ in range(15 if on_cpu else 30)]
        for name in ACTIVATIONS:
            ratio = statistics.median(times[name] / times["bare"] for times in rounds)
            row(f"{network} in {dtype} with a bias and {name}, over bare", 100 * (ratio - 1), "%", "5")


def memory(predictor: mlgo.Predictor, context: Context, calls: int) -> None:
    queue, draw = cl.CommandQueue(context.cl), partial(random.Random(0).randint, 8, 64)
    data, resident = to_device(queue, np.ones(64 * 64, np.float32)).data, []
    for count in (calls // 5, calls):  # the first fills the caches, and builds the kernels
        for call in range(count):
            m, n, k = draw(), draw(), draw()
            predictor.matmul(
                Array(queue, (m, k), np.float32, data=data), Array(queue, (k, n), np.float32, data=data)
            )
            if call % 100 == 0:
                queue.finish()
        gc.collect()
        resident.append(int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 2**20)
    row(
        f"growth from {resident[0]:.0f} MiB over {calls:,} changing shapes",
        resident[1] - resident[0],
        "MiB",
        "none",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", help="a .mlgo file with f32 trees")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--dtype", nargs="+", choices=["f32", "f16"], default=["f32"], help="of the epilogues"
    )
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--device")
    arguments = parser.parse_args()
    ip, _ = next(iter(read_forests(arguments.file)))
    opencl = OpenCL(find_device(arguments.device))
    print(opencl.context.device.name)
    with mlgo.Predictor(arguments.file, ip=ip, device=arguments.device, tuning_level="none") as predictor:
        parts = {
            "answers": lambda: answers(predictor),
            "start-up": lambda: start_up(arguments.file, ip),
            "overhead": lambda: overhead(predictor, opencl.context),
            "epilogues": lambda: [epilogues(predictor, opencl, dtype) for dtype in arguments.dtype],
            "memory": lambda: memory(predictor, opencl.context, arguments.calls),
            "pauses": lambda: bench_pauses.report(arguments.device),
        }
        for part in arguments.only:
            parts[part]()


if __name__ == "__main__":
    main()
