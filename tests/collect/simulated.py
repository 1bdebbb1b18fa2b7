"""A device whose true times are a formula, so that faults can be injected and winners are known."""

import math
import random
import time
from dataclasses import replace
from itertools import product

from mlgo import Problem
from mlgo.benches.base import Bench, Costs, Description, Inspection, Offer
from mlgo.gemm.config import Candidate
from mlgo.store.records import Failure, Fault, Timing, Usage
from mlgo.store.setup import Setup

TILES = sorted(product((1, 2, 4, 8), (2, 4, 8, 16, 32)), key=lambda tile: abs(math.log2(math.prod(tile)) - 4))
LABELS = [Candidate(f"tile {m}x{n}") for m, n in TILES]
DEFAULT = LABELS[0]


def problems(count, seed=0):
    draw = random.Random(seed)
    shapes = ([round(2 ** draw.uniform(1, 10)) for _ in "mnk"] for _ in range(count))
    return {Problem(*shape): Usage() for shape in shapes}


def true_us(problem, label):
    """Larger problems want larger tiles."""
    m0, n0 = TILES[LABELS.index(label)]
    misfit = (math.log2(m0) - math.log2(problem.m) / 3.3) ** 2 + (
        math.log2(n0) - math.log2(problem.n) / 2
    ) ** 2
    return (5 + problem.flops / 1e6) * (1 + 0.1 * misfit)


def write_table(path, count):
    rows = (f"{p.m},{p.n},{p.k},1,{c},{true_us(p, c)!r}\n" for p in problems(count) for c in LABELS)
    path.write_text("m,n,k,b,candidate,time_us\n" + "".join(rows))
    return path


class Simulated(Bench):
    """`slowdown` and `fault` are given the number of timings so far; `fault` also the request.

    With `own_time`, its clock moves only as it works, and nothing sleeps.
    """

    true_us = staticmethod(true_us)

    def __init__(
        self,
        *,
        noise=0.0,
        seed=0,
        cell_s=0.0,
        build_s=0.0,
        slowdown=None,
        fault=None,
        name="Sim",
        own_time=False,
    ):
        self.description = Description(Setup("mlgo", "1", "derived", name, "1.0", "sim"))
        self.offer = Offer(DEFAULT, {"rapid": LABELS[:6], "normal": LABELS, "exhaustive": LABELS})
        self.cell_s, self.build_s, self.slowdown, self.fault = cell_s, build_s, slowdown, fault
        self.noise, self.draw = noise, random.Random(seed)
        self.asked, self.built, self.now = [], set(), 0.0 if own_time else None

    def describe(self):
        return replace(self.description, costs=Costs(self.cell_s, self.build_s, frozenset(self.built)))

    def inspect(self, cells):
        return {problem: self.inspection(problem, candidates) for problem, candidates in cells.items()}

    def inspection(self, problem, candidates):
        if problem.m > 1 << 20:
            return Inspection("it is too large")
        return Inspection(None, self.offer, self.offer.default, {label: label for label in candidates})

    def measure(self, requests, deadline):
        for request in requests:
            if self.clock() >= deadline:
                return
            self.work(self.cell_s + self.build_s * (request.candidate not in self.built))
            self.built.add(request.candidate)
            self.asked.append(request)
            yield request.answered(self.result(request))

    def clock(self):
        return time.monotonic() if self.now is None else self.now

    def work(self, seconds):
        if self.now is not None:
            self.now += seconds
        elif seconds:
            time.sleep(seconds)

    def result(self, request):
        if self.fault and self.fault(len(self.asked), request):
            return Failure(Fault.RUN, "out of resources")
        time_us = self.true_us(request.problem, request.candidate) * self.draw.lognormvariate(0, self.noise)
        time_us *= self.slowdown(len(self.asked)) if self.slowdown else 1
        return Timing(time_us, (time_us,) * (1 if time_us > request.cutoff_us else 5))
