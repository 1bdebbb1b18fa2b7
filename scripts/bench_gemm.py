"""Our kernels beside CLBlast, cuBLAS and OpenBLAS, whichever are present, in one run.

    python scripts/bench_gemm.py heuristics.mlgo datasets/network_layers.csv --plot gemm.png

"Trees" is the config that the file picks. "Best" is the winner of a sweep over the `normal` level, and
"best launch" the winner of a sweep over launches for the trees' config. Every winner is timed afresh.
"""

import argparse
import math
import statistics
import warnings
from collections import defaultdict
from contextlib import closing
from dataclasses import replace

from gemm_libraries import Entrant, OpenCL, cublas, openblas

import mlgo
from mlgo.collect.kernels import KernelBench, Trial, open_kernel_bench
from mlgo.gemm.config import from_label
from mlgo.opencl.context import Context
from mlgo.opencl.discovery import find_device
from mlgo.opencl.launch import Launch
from mlgo.opencl.plan import make_plan
from mlgo.opencl.work_groups import rivals
from mlgo.shapes.sources import load_workload
from mlgo.timings.bench import Request
from mlgo.timings.records import Timing

ROUNDS, FINALISTS, BURST_US = 5, 2, 5000
# Staged launches that the rule never considers, so that it is not compared only with its own options.
OTHER_STAGED = [((16, 16, 1), 8), ((16, 16, 1), 16), ((8, 16, 1), 16), ((16, 8, 2), 32), ((8, 8, 4), 32)]

Times = dict[str, dict[mlgo.Problem, float]]


def winners(bench: KernelBench, trials: list[Trial]) -> dict[mlgo.Problem, list[Trial]]:
    found = defaultdict(list)
    for trial, result in bench.try_out(trials, math.inf):
        if isinstance(result, Timing):
            found[trial.request.problem].append((result.time_us, trial))
    return {
        p: [trial for _, trial in sorted(row, key=lambda x: x[0])[:FINALISTS]] for p, row in found.items()
    }


def launch_trials(bench: KernelBench, problem: mlgo.Problem, config: mlgo.Config) -> list[Trial]:
    plan = make_plan(bench.device(problem.dtype), problem, config)
    if not plan.launch.splits:
        return []
    launches = [x for x in rivals(plan, "normal") if 64 <= math.prod(x.group) <= 512]
    if plan.config.m0 * plan.config.n0 >= 8:
        launches += [Launch("staged", group, max(depth, config.k0)) for group, depth in OTHER_STAGED]
    # A launch of a few work-items on a large product would take most of the run, and cannot win.
    busy = [x for x in launches if problem.flops < 1e9 or x.style == "staged" or x.group[0] >= 4]
    return [Trial(Request(problem, str(config), cutoff_us=0), launch) for launch in busy]


def race(entrants: dict[str, list[Entrant]], problem: mlgo.Problem, burst: Times, python: Times) -> None:
    """All take turns, for several rounds. Of a name's finalists, a first race picks the one that runs."""
    counts, chosen = {}, {}
    for name, finalists in entrants.items():
        for entrant in finalists:
            entrant.burst_us(1)  # builds and warms up
        counts[name] = min(50, math.ceil(BURST_US / finalists[0].burst_us(1)) + 1)
        chosen[name] = min(finalists, key=lambda entrant: entrant.burst_us(counts[name]))
    rounds = [
        {name: entrant.burst_us(counts[name]) for name, entrant in chosen.items()} for _ in range(ROUNDS)
    ]
    for name, entrant in chosen.items():
        burst[name][problem] = statistics.median(times[name] for times in rounds)
        if entrant.python_us:
            python[name][problem] = statistics.median(entrant.python_us(counts[name]) for _ in range(3))


def measure(arguments: argparse.Namespace, problems: list[mlgo.Problem]) -> tuple[str, Times, Times]:
    context = Context.on(find_device(arguments.device))
    opencl, cpu = OpenCL(context), context.device.kind == "CPU"
    with closing(open_kernel_bench(device=arguments.device, reader="mlgo")) as bench:
        ip = arguments.ip or bench.setup.ip
        predictor = mlgo.Predictor(
            arguments.file, device=arguments.device, ip=ip, tuning_level="none", strict=True
        )
        typed = [replace(problem, dtype=dtype) for dtype in arguments.dtype for problem in problems]
        picked = {problem: predictor.predict(problem).config for problem in typed}
        labels = bench.candidates("f32", "normal")
        best = winners(bench, [Trial(Request(problem, label)) for problem in problems for label in labels])
        launches = winners(bench, [t for p in problems for t in launch_trials(bench, p, picked[p])])

    burst, python = defaultdict(dict), defaultdict(dict)
    for problem in typed:
        opencl.load(problem)
        device = context.device_for(problem.dtype)
        trees = opencl.ours(make_plan(device, problem, picked[problem]), predictor)
        entrants = {f"mlgo {problem.dtype}, trees": [trees]}
        if problem.dtype == "f32":
            for name, trials in (("best", best), ("best launch", launches)):
                plans = [
                    make_plan(device, problem, from_label(t.request.candidate), t.launch)
                    for t in trials.get(problem, [])
                ]
                if plans:
                    entrants[f"mlgo f32, {name}"] = [trees, *map(opencl.ours, plans)]
            peers = {"CLBlast": opencl.clblast(), **({} if cpu else cublas(problem))}
            peers["OpenBLAS"] = openblas(problem, shares_cores=cpu)
            entrants |= {name: [entrant] for name, entrant in peers.items() if entrant}
        race(entrants, replace(problem, dtype="f32"), burst, python)
    predictor.close()
    return context.device.name, burst, python


def report(title: str, problems: list[mlgo.Problem], burst: Times, python: Times) -> None:
    def mean(times: dict[mlgo.Problem, float]) -> float:
        return statistics.geometric_mean(times[problem] for problem in problems)

    ours, flops = mean(burst["mlgo f32, trees"]), mean({problem: problem.flops for problem in problems})
    print(f"\n{title}\n{'':24}{'us a call':>11}{'GFLOP/s':>10}{'f32 trees are':>15}{'from Python':>16}")
    for name, times in burst.items():
        if all(problem in times for problem in problems):
            in_python = f"{mean(python[name]):.1f}" if name in python else "-"
            time_us = mean(times)
            print(
                f"{name:24}{time_us:11.2f}{flops / time_us / 1e3:10,.0f}{time_us / ours:14.2f}x{in_python:>16}"
            )


def plot(path: str, device: str, burst: Times) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.5), dpi=110, layout="constrained")
    axes = figure.subplots()
    for name, marker in (("mlgo f32, trees", "o"), ("cuBLAS", "x"), ("CLBlast", "+"), ("OpenBLAS", "1")):
        if times := burst.get(name):
            speeds = [problem.flops / time_us / 1e3 for problem, time_us in times.items()]
            axes.loglog([problem.flops / 1e6 for problem in times], speeds, marker, label=name, markersize=4)
    axes.set(xlabel="MFLOP in the product", ylabel="GFLOP/s", title=f"f32 GEMM on {device}")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", help="a .mlgo file with trees for this device")
    parser.add_argument("sources", nargs="+", help="suites, shape CSVs or models")
    parser.add_argument(
        "--alone", type=int, nargs="*", default=[], metavar="N", help="also N,N,N, shown apart"
    )
    parser.add_argument("--dtype", nargs="*", default=[], help="also the trees for these types")
    parser.add_argument("--device")
    parser.add_argument("--ip", help="whose trees to use, if not this device's")
    parser.add_argument("--plot", metavar="PNG")
    arguments = parser.parse_args()
    arguments.dtype = list(dict.fromkeys(["f32", *arguments.dtype]))
    warnings.simplefilter("ignore", mlgo.MlgoWarning)

    layers = list(load_workload(arguments.sources, dtypes=["f32"]).problems)
    squares = [mlgo.Problem(size, size, size) for size in arguments.alone]
    device, burst, python = measure(arguments, list(dict.fromkeys(layers + squares)))
    report(f"{device}: geometric means over {len(layers)} shapes", layers, burst, python)
    for square in squares:
        report(f"{square} alone", [square], burst, python)
    if arguments.plot:
        plot(arguments.plot, device, burst)


if __name__ == "__main__":
    main()
