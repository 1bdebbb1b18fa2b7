"""Our kernels beside CLBlast, cuBLAS and OpenBLAS, whichever are present, in one run.

    python scripts/bench_gemm.py heuristics.mlgo datasets/network_layers.csv --plot gemm.png

"Trees" is the config that the file picks. "Best" is the winner of a sweep over the `normal` level, and
"best launch" the winner of a sweep over launches for the trees' config. Every winner is timed afresh.
"""

import argparse
import math
import statistics
import sys
import time
from collections import defaultdict
from contextlib import closing, suppress
from dataclasses import replace

import pyopencl as cl
from gemm_libraries import Entrant, OpenCL, cublas, openblas

import mlgo
from mlgo.benches.opencl.builds import Builds
from mlgo.gemm.ip import device_ip
from mlgo.opencl.driver.context import Context
from mlgo.opencl.driver.discovery import find_device
from mlgo.opencl.plan.device import Device
from mlgo.opencl.plan.families.staged import StagedLaunch
from mlgo.opencl.plan.launch import Launch
from mlgo.opencl.plan.plan import Plan, Unrunnable, make_plan
from mlgo.opencl.plan.space import candidates
from mlgo.opencl.plan.variant import variant_of
from mlgo.opencl.plan.work_groups import rivals
from mlgo.opencl.timing.timer import Timer
from mlgo.options import ShapeOptions
from mlgo.shapes.sources import load_workload
from mlgo.timings.records import Timing

FINALISTS = 2
# Staged launches that the rule never considers, so that it is not compared only with its own options.
OTHER_STAGED = [((16, 16, 1), 8), ((16, 16, 1), 16), ((8, 16, 1), 16), ((16, 8, 2), 32), ((8, 8, 4), 32)]

Times = dict[str, dict[mlgo.Problem, float]]


def other_launches(plan: Plan) -> list[Plan]:
    """On a GPU: the work-group tuner's sizes that fill whole warps, and more staged shapes."""
    if not plan.launch.splits_k:
        return []
    launches = [
        x for x in rivals(plan, "normal") if math.prod(x.group) in (64, 128, 256, 512) and x.group[0] > 1
    ]
    if plan.config.m0 * plan.config.n0 >= 8:
        launches += [StagedLaunch(group, max(depth, plan.config.k0)) for group, depth in OTHER_STAGED]
    return runnable(plan.device, plan.problem, [(plan.config, launch) for launch in launches])


def runnable(
    device: Device, problem: mlgo.Problem, ways: list[tuple[mlgo.Config, Launch | None]]
) -> list[Plan]:
    plans = []
    for config, launch in ways:
        with suppress(Unrunnable):
            plans.append(make_plan(device, problem, config, launch))
    return list(dict.fromkeys(plans))


def build(context: Context, name: str | None, plans: list[Plan]) -> None:
    with closing(Builds(context.device, name, None)) as builds:
        started = {(variant := variant_of(plan)): builds.of(variant, plan) for plan in plans}
        for variant, built in started.items():
            assert isinstance(built.result(), bytes), (variant, built.result())
            context.kernels(variant, built.result())


def finalists(opencl: OpenCL, plans: list[Plan]) -> list[Plan]:
    times = {}
    for plan in plans:
        with suppress(cl.Error):  # a work-group too large for the kernel's registers
            times[plan] = opencl.ours(plan).burst_us(1 if plan.problem.flops > 1e9 else 4)
    return sorted(times, key=times.get)[:FINALISTS]


def race(
    entrants: dict[str, list[Entrant]], problem: mlgo.Problem, burst: Times, python: Times, cpu: bool
) -> None:
    """All take turns, and each keeps its fastest burst. Of a name's finalists, a first race picks one."""
    # A CPU's threads take some milliseconds to spread over its cores, which other work disturbs.
    rounds, burst_us = (7, 40_000) if cpu else (3, 3000)
    counts, chosen = {}, {}
    for name, rivalry in entrants.items():
        for entrant in rivalry:
            entrant.burst_us(1)  # builds and warms up
        counts[name] = min(200 if cpu else 50, math.ceil(burst_us / rivalry[0].burst_us(1)) + 1)
        chosen[name] = min(rivalry, key=lambda entrant: entrant.burst_us(counts[name]))
    laps = [{name: entrant.burst_us(counts[name]) for name, entrant in chosen.items()} for _ in range(rounds)]
    for name, entrant in chosen.items():
        burst[name][problem] = min(lap[name] for lap in laps)
        if entrant.python_us:
            python[name][problem] = min(entrant.python_us(counts[name]) for _ in range(3))


def measure(arguments: argparse.Namespace, problems: list[mlgo.Problem]) -> tuple[str, Times, Times]:
    context = Context.on(find_device(arguments.device))
    device, opencl, timer = context.device, OpenCL(context), Timer(context)
    ip, cpu = arguments.ip or device_ip(device.name), device.kind == "CPU"
    predictor = mlgo.Predictor(
        arguments.file, device=arguments.device, ip=ip, tuning_level="none", strict=True
    )
    typed = [replace(problem, dtype=dtype) for dtype in arguments.dtype for problem in problems]
    picked = {p: make_plan(context.device_for(p.dtype), p, predictor.predict(p).config) for p in typed}
    configs = [(config, None) for config in candidates(device, "f32", "normal", images=True)]
    sweeps = {
        p: {"best": runnable(device, p, configs), "best launch": other_launches(picked[p])} for p in problems
    }
    swept = [plan for sweep in sweeps.values() for plans in sweep.values() for plan in plans]
    build(context, arguments.device, [*picked.values(), *swept])

    def checked(plan: Plan, predictor: mlgo.Predictor | None = None) -> Entrant:
        assert isinstance(result := timer.time(plan, 0, b""), Timing), (plan, result)
        return opencl.ours(plan, predictor)

    burst, python = defaultdict(dict), defaultdict(dict)
    for number, problem in enumerate(typed):
        if number % 50 == 0:
            print(f"{number} of {len(typed)} at {time.strftime('%X')}", file=sys.stderr)
        opencl.load(problem)
        trees = checked(picked[problem], predictor)
        entrants = {f"mlgo {problem.dtype}, trees": [trees]}
        if problem.dtype == "f32":
            for name, plans in sweeps[problem].items():
                if plans:
                    entrants[f"mlgo f32, {name}"] = [
                        Entrant(trees.burst_us),
                        *map(checked, finalists(opencl, plans)),
                    ]
            peers = {"CLBlast": opencl.clblast(), **({} if cpu else cublas(problem))}
            peers["OpenBLAS"] = openblas(problem, shares_cores=cpu)
            entrants |= {name: [entrant] for name, entrant in peers.items() if entrant}
        race(entrants, replace(problem, dtype="f32"), burst, python, cpu)
    predictor.close()
    return device.name, burst, python


def report(title: str, problems: list[mlgo.Problem], burst: Times, python: Times) -> None:
    def mean(times: dict[mlgo.Problem, float]) -> float:
        return statistics.geometric_mean(times[problem] for problem in problems)

    ours, flops = mean(burst["mlgo f32, trees"]), mean({problem: problem.flops for problem in problems})
    print(f"\n{title}")
    print(f"{'us a call':>35}{'GFLOP/s':>10}{'÷ trees':>10}{'us in Python':>14}")
    for name, times in burst.items():
        if all(problem in times for problem in problems):
            in_python = f"{mean(python[name]):.1f}" if name in python else "-"
            time_us = mean(times)
            speed = flops / time_us / 1e3
            print(f"{name:24}{time_us:11.2f}{speed:10,.0f}{time_us / ours:9.2f}x{in_python:>14}")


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

    layers = list(load_workload(ShapeOptions(sources=arguments.sources, dtypes=["f32"])).problems)
    squares = [mlgo.Problem(size, size, size) for size in arguments.alone]
    device, burst, python = measure(arguments, list(dict.fromkeys(layers + squares)))
    report(f"{device}: geometric means over {len(layers)} shapes", layers, burst, python)
    for square in squares:
        report(f"{square} alone", [square], burst, python)
    if arguments.plot:
        plot(arguments.plot, device, burst)


if __name__ == "__main__":
    main()
