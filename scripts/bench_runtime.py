"""What the runtime costs: answers, start-up, `matmul`'s overhead and memory. A time is the least of several.

python scripts/bench_runtime.py models/acl_h200_f32.mlgo
"""

import argparse
import compileall
import gc
import random
import subprocess
import sys
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyopencl as cl
from pyopencl.array import Array, to_device

import mlgo
from mlgo.heuristics.heuristics import read_forests
from mlgo.opencl.driver.context import Context
from mlgo.opencl.driver.discovery import find_device
from mlgo.opencl.driver.operator import Gemm
from mlgo.opencl.plan.plan import make_plan


def row(what: str, figure: float, unit: str, target: str) -> None:
    print(f"{what:52}{figure:9.2f} {unit:4} target: {target}")


def answers(predictor: mlgo.Predictor) -> None:
    draw = partial(random.Random(0).randint, 8, 3000)
    rounds = []
    for _ in range(7):
        problems = [mlgo.Problem(draw(), draw(), draw()) for _ in range(3000)]
        start = time.perf_counter()
        choices = list(map(predictor.predict, problems))
        rounds.append((time.perf_counter() - start) / len(problems))
        assert all(choice.source == "tree" for choice in choices)
    row("a new problem, from a tree", min(rounds) * 1e6, "us", "15")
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
    row("import, load and first answer, over a bare Python", (first - bare) * 1e3, "ms", "60")
    row("mlgo predict", predict, "s", "0.3")
    row("mlgo --help", help_, "s", "0.3")


def overhead(predictor: mlgo.Predictor, context: Context) -> None:
    """By hand, the output exists and each kernel's arguments are set already."""
    queue, problem = cl.CommandQueue(context.cl), mlgo.Problem(16, 16, 16)
    a, b = (to_device(queue, np.ones((16, 16), np.float32)) for _ in range(2))
    gemm = Gemm(context, make_plan(context.device, problem, predictor.predict(problem).config))
    out, lhs, rhs = (cl.Buffer(context.cl, cl.mem_flags.READ_WRITE, 1 << 16) for _ in range(3))
    gemm.run(queue, a.data, gemm.pack_rhs(queue, b.data, lambda _: rhs), out, lambda _: lhs)

    def enqueue_us(call: Callable[[], object]) -> float:
        """The calls wait behind an event, so a CPU device takes no core from them."""
        cl.enqueue_marker(queue, wait_for=[hold := cl.UserEvent(context.cl)])
        seconds = timeit.timeit(call, number=100)
        hold.set_status(cl.command_execution_status.COMPLETE)
        queue.finish()
        return seconds * 1e4

    def by_hand(names: list[str]) -> None:
        for name in names:
            cl.enqueue_nd_range_kernel(queue, gemm.kernels[name].cl, *gemm.sizes[name])

    for what, right, skipped in (
        ("prepared weights", predictor.prepare(b), "pack_rhs"),
        ("two arrays", b, ""),
    ):
        calls = (
            partial(predictor.matmul, a, right),
            partial(by_hand, [n for n in gemm.kernels if n != skipped]),
        )
        calls[0]()
        ours, theirs = map(min, zip(*(map(enqueue_us, calls) for _ in range(50)), strict=True))
        row(f"matmul on {what}, over {theirs:.1f} us by hand", ours - theirs, "us", "20")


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
    parser.add_argument("--calls", type=int, default=100_000)
    arguments = parser.parse_args()
    ip, _ = next(iter(read_forests(arguments.file)))
    context = Context.on(find_device(None))
    print(context.device.name)
    with mlgo.Predictor(arguments.file, ip=ip, tuning_level="none") as predictor:
        answers(predictor)
        start_up(arguments.file, ip)
        overhead(predictor, context)
        memory(predictor, context, arguments.calls)


if __name__ == "__main__":
    main()
