"""The gain that `tune` prints, beside a timing of the same kernels that shares no code with its race.

    python scripts/benchmarks/bench_retime.py resnet50 bert-base [--budget 90s]

Each network is tuned in a new folder. Then two Predictors, one with the file and one with none, take turns
at its layers through `matmul`, on prepared weights, and their profiles give the kernels' times.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyopencl as cl
from pyopencl.array import to_device

import mlgo
from mlgo.opencl.discovery import find_device

ROUNDS, CALLS = 9, 6


def kernel_times(predictor: mlgo.Predictor) -> dict[str, list[float]]:
    """By name, the microseconds of each call, less any packing of the weights."""
    predictor.write_profile("profile.json")
    profile = json.loads(Path("profile.json").read_text())["ArmNN"]
    names = {call["GUID"]: call["Layer Name"] for call in profile["Graph"]}
    times = defaultdict(list)
    for call in profile["inference_measurements_#1"]["Execute_#2"].values():
        if "GUID" in call:
            timers = (timer for key, timer in call.items() if "gemm_mm" in key or "reshape_lhs" in key)
            times[names[call["GUID"]]].append(sum(timer["raw"][0] for timer in timers))
    return times


def retime(problems: list[dict]) -> float:
    """The total time with no file ÷ that with the file."""
    context = cl.Context([find_device(None)])
    queue = cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)
    rng, options = np.random.default_rng(0), {"tuning_level": "none", "profiling": True}
    with (
        mlgo.Predictor(**options) as untuned,
        mlgo.Predictor("heuristics.mlgo", strict=True, **options) as tuned,
    ):
        for number, problem in enumerate(problems):
            m, n, k, b = (problem[name] for name in "mnkb")
            a, w = (
                to_device(queue, rng.standard_normal(size, np.float32)) for size in ((b, m, k), (b, k, n))
            )
            weights = {predictor: predictor.prepare(w) for predictor in (untuned, tuned)}
            for turn in range(ROUNDS):
                for predictor in (untuned, tuned)[:: (-1) ** turn]:
                    for _ in range(CALLS):
                        predictor.matmul(a, weights[predictor], name=str(number))
                    queue.finish()
        before, after = (
            sum(problem["count"] * statistics.median(times[str(i)]) for i, problem in enumerate(problems))
            for times in map(kernel_times, (untuned, tuned))
        )
    return before / after


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("networks", nargs="+", help="suites, or absolute paths of f32 sources")
    parser.add_argument("--budget", default="90s")
    arguments = parser.parse_args()
    for network in arguments.networks:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            command = [sys.executable, "-m", "mlgo", "tune", network, "--budget", arguments.budget, "--json"]
            (verdict,) = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
            if verdict["reason"]:
                sys.exit(f"{network}: {verdict['reason']}")
            again = retime(verdict["problems"])
        print(
            f"{network} on {verdict['device']}: tune says {verdict['verdict']}, {verdict['gain']:.3f}x "
            f"({verdict['low']:.3f}x to {verdict['high']:.3f}x); timed again, {again:.3f}x; "
            f"they differ by {abs(verdict['gain'] / again - 1):.1%} (target: 10 %)",
            flush=True,
        )


if __name__ == "__main__":
    main()
