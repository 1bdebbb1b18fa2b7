"""A mobile driver resets the GPU after a kernel has run too long. A launch may take half of that time."""

import os
from collections.abc import Callable
from dataclasses import replace

from mlgo.opencl.plan.device import Device
from mlgo.opencl.plan.plan import Plan, make_plan
from mlgo.timings.records import Failure, Fault

SAFE_FLOPS_PER_US = 400  # any GPU is faster, with any config

_WATCHDOG_US, _PANFROST_WATCHDOG_US = 5_000_000, 500_000
_WORST_SLOWDOWN = 1000  # of a poor config on a large product, against the best rate that the GPU has shown


def too_long(plan: Plan, best_flops_per_us: float, time_us: Callable[[Plan], float]) -> Failure | None:
    """Run ever larger parts of a big product on a GPU, until the whole is known to be safe or not."""
    limit_us = _watchdog_us(plan.device) / 2
    flops = limit_us * max(SAFE_FLOPS_PER_US, best_flops_per_us / _WORST_SLOWDOWN)
    while plan.device.kind != "CPU" and flops < plan.problem.flops:
        part_us = time_us(part := _shrunk(plan, flops))
        expected_us = part_us * plan.problem.flops / part.problem.flops
        if expected_us < limit_us:
            break
        if part_us > limit_us / 16:
            return Failure(Fault.TIMEOUT, f"not run: one launch would take {expected_us / 1e6:.1f} s")
        flops *= 8  # the part was too small to fill the GPU
    return None


def _watchdog_us(device: Device) -> float:
    """Mesa also says "Panfrost" of the newer GPUs, whose kernel driver is Panthor."""
    on_panfrost = "Panfrost" in device.name and not os.path.exists("/sys/module/panthor")
    return _PANFROST_WATCHDOG_US if on_panfrost else _WATCHDOG_US


def _shrunk(plan: Plan, flops: float) -> Plan:
    """The same kernels on at most `flops` of the problem, or on one tile."""
    problem = plan.problem
    for name, least in (("b", 1), ("m", plan.config.m0), ("n", plan.config.n0), ("k", 1)):
        size = getattr(problem, name)
        problem = replace(problem, **{name: min(size, max(least, int(size * flops / problem.flops)))})
    return make_plan(plan.device, problem, plan.config, plan.launch)
