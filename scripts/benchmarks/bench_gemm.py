"""Whole networks through the public API, beside cuBLAS on a GPU or OpenBLAS on a CPU, and CLBlast.

    python scripts/benchmarks/bench_gemm.py models/h200.mlgo --dtype f32 f16 qasymm8 [--square 1024 4096]

Each layer runs the config that the file picks. A figure is a speed relative to the strongest peer: cuBLAS
from a CUDA graph, or OpenBLAS.
"""

import argparse
import itertools
import statistics
from collections import defaultdict
from pathlib import Path

from gemm_libraries import Entrant, Layers, OpenCL, cublas, openblas

import mlgo
from mlgo.opencl.discovery import find_device
from mlgo.options import ShapeOptions
from mlgo.shapes.workload import load_workload

NETWORKS = ["resnet50", "bert-base", "decoder-prefill", "decoder-decode"]
CLOCKS = {"device_us": "device time", "wall_us": "wall time from Python"}
ROUNDS = 9
SQUARE_LAYERS = 4

Times = dict[str, dict[str, float]]  # by library, then by workload


def layers_of(source: str, dtype: str) -> Layers:
    """Each problem as often as it occurs, and in turn with the others, as in a network."""
    problems = load_workload(ShapeOptions(sources=[source], dtypes=[dtype])).problems
    repeats = ([problem] * usage.count for problem, usage in problems.items())
    return [problem for turn in itertools.zip_longest(*repeats) for problem in turn if problem]


def race(entrants: dict[str, Entrant], clock: str) -> dict[str, float]:
    """All take turns, and each one's median counts. The first round only warms up."""
    rounds = [
        {name: getattr(entrant, clock)() for name, entrant in entrants.items()} for _ in range(ROUNDS + 1)
    ]
    return {name: statistics.median(times[name] for times in rounds[1:]) for name in entrants}


def measure(
    opencl: OpenCL, predictor: mlgo.Predictor, bare: mlgo.Predictor, workloads: dict[str, Layers]
) -> dict[str, Times]:
    on_cpu = opencl.context.device.kind == "CPU"
    clocks: dict[str, Times] = {clock: defaultdict(dict) for clock in (["wall_us"] if on_cpu else CLOCKS)}
    for workload, layers in workloads.items():
        entrants = (
            opencl.ours(predictor, layers)
            | {"mlgo, bind, no file": opencl.bound(bare, layers)}
            | ({} if on_cpu else cublas(layers))
        )
        if layers[0].dtype == "f32":
            entrants |= opencl.clblast(layers) | (openblas(layers) if on_cpu else {})
        for clock, times in clocks.items():
            for name, time_us in race(entrants, clock).items():
                times[name][workload] = time_us
    return clocks


def shares(times: Times) -> Times:
    """Of the reference's speed, which is our own where there is no other library."""
    reference = times.get("cuBLAS, graph") or times.get("OpenBLAS") or times["mlgo, bind"]
    return {name: {key: reference[key] / own[key] for key in own} for name, own in times.items()}


def report(title: str, times: Times, networks: list[str]) -> None:
    columns = ["mean", "worst", *times["mlgo, bind"]]
    print(f"\n{title}\n{'':30}" + "".join(f"{column:>17.16}" for column in columns))
    for name, own in shares(times).items():
        of_networks = [own[network] for network in networks]
        cells = [f"{statistics.geometric_mean(of_networks):.2f}", f"{min(of_networks):.2f}"]
        cells += [f"{share:.2f} {times[name][key]:8,.0f} us" for key, share in own.items()]
        print(f"{name:30}" + "".join(f"{cell:>17}" for cell in cells), flush=True)


def plot(path: str, device: str, by_dtype: dict[str, Times]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4), dpi=110, layout="constrained")
    axes, width = figure.subplots(), 0.8 / len(by_dtype)
    for number, (dtype, times) in enumerate(by_dtype.items()):
        ours = shares(times)["mlgo, bind"]
        places = [index - 0.4 + (number + 0.5) * width for index in range(len(ours))]
        axes.bar_label(axes.bar(places, ours.values(), width, label=dtype), fmt="%.2f", fontsize=8)
        axes.set_xticks(range(len(ours)), ours, fontsize=9)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(ylabel="speed relative to the strongest peer", title=f"Whole networks through bind, on {device}")
    axes.legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", help="a .mlgo file with trees for this device")
    parser.add_argument("networks", nargs="*", default=NETWORKS, help="suites, shape CSVs or models")
    parser.add_argument("--also", nargs="*", default=[], help="more of those, left out of the mean")
    parser.add_argument("--square", type=int, nargs="*", default=[], metavar="N", help="likewise, N×N×N")
    parser.add_argument("--dtype", nargs="*", default=["f32"])
    parser.add_argument("--device")
    parser.add_argument("--ip", help="whose trees to use, if not this device's")
    parser.add_argument("--plot", metavar="PNG")
    arguments = parser.parse_args()

    opencl, plotted = OpenCL(find_device(arguments.device)), {}
    device, networks = opencl.context.device.name, [Path(source).stem for source in arguments.networks]
    choosing = {"device": arguments.device, "ip": arguments.ip, "tuning_level": "none", "strict": True}
    for dtype in arguments.dtype:
        workloads = {Path(s).stem: layers_of(s, dtype) for s in (*arguments.networks, *arguments.also)}
        workloads |= {f"{n}³": [mlgo.Problem(n, n, n, dtype=dtype)] * SQUARE_LAYERS for n in arguments.square}
        with mlgo.Predictor(arguments.file, **choosing) as predictor, mlgo.Predictor(**choosing) as bare:
            for clock, times in measure(opencl, predictor, bare, workloads).items():
                report(f"{device}, {dtype}, {CLOCKS[clock]}", times, networks)
                plotted.setdefault(dtype, times)
    if arguments.plot:
        plot(arguments.plot, device, plotted)


if __name__ == "__main__":
    main()
