"""Whether it matters that a network's weights are not in the GPU's cache when a cell is timed.

    python scripts/bench_cold.py --dtype f32 f16 qasymm8

Each layer's winner is picked once on warm weights and once on cold ones. Both are then timed afresh, cold.
"""

import argparse
import math
import statistics
from contextlib import closing

from bench_gemm import NETWORKS, layers_of

from mlgo.benches.opencl.builds import Builds
from mlgo.opencl.context import Context
from mlgo.opencl.discovery import find_device
from mlgo.opencl.plan import Plan, make_plan, variant_of
from mlgo.opencl.space import candidates
from mlgo.opencl.timer import Timer

ROUNDS = 5


def build(context: Context, name: str | None, plans: list[Plan]) -> None:
    with closing(Builds(context.device, name, None)) as builds:
        variants = {variant_of(plan): plan for plan in plans}
        builds.start(variants, needed=True)
        builds.wait_for(variants, math.inf, every=True)
        context.binaries |= builds.finished(variants)


def time_us(timer: Timer, plan: Plan) -> float:
    return timer.time([(plan, variant_of(plan), math.inf)], {})[0].time_us


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--dtype", nargs="*", default=["f32"])
    parser.add_argument("--level", default="rapid")
    parser.add_argument("--device")
    arguments = parser.parse_args()
    context = Context.on(find_device(arguments.device))
    warm, cold = Timer(context, cold_weights=False), Timer(context)
    print(f"{context.device.name}\n{'':24}other winner  cold ÷ warm time  warm winners ÷ cold winners")
    for dtype in arguments.dtype:
        device = context.device_for(dtype)
        configs = candidates(device, dtype, arguments.level, images=False)
        networks = {network: layers_of(network, dtype) for network in NETWORKS}
        plans = {
            p: [make_plan(device, p, c) for c in configs] for layers in networks.values() for p in layers
        }
        build(context, arguments.device, [plan for rivals in plans.values() for plan in rivals])
        differs, times = {}, {}
        for problem, rivals in plans.items():
            by_warm, by_cold = (min(rivals, key=lambda plan, t=t: time_us(t, plan)) for t in (warm, cold))
            ways = (warm, by_warm), (cold, by_warm), (cold, by_cold)
            rounds = [[time_us(*way) for way in ways] for _ in range(ROUNDS)]
            differs[problem] = by_warm != by_cold
            times[problem] = list(map(statistics.median, zip(*rounds, strict=True)))
        for network, layers in networks.items():
            when_warm, warm_winners, cold_winners = map(sum, zip(*map(times.get, layers), strict=True))
            count = f"{sum(differs[problem] for problem in set(layers))} of {len(set(layers))}"
            ratios = f"{warm_winners / when_warm:18.2f}{warm_winners / cold_winners:29.3f}"
            print(f"{dtype + ' ' + network:24}{count:>12}{ratios}", flush=True)


if __name__ == "__main__":
    main()
