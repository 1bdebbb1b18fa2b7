"""What a cell costs on the agent beside its samples, as learnt from the cells so far."""

from collections import deque
from collections.abc import Hashable
from statistics import fmean

from mlgo.benches.acl.agent.runner import LAUNCHES
from mlgo.gemm.candidate import Candidate
from mlgo.gemm.config import clamp
from mlgo.gemm.problem import Problem
from mlgo.timings.bench import PRICED_RUNS
from mlgo.timings.records import Cell, Timing

_REMEMBERED = 64  # cells; builds come in batches, so one cell says little
_FIRST_GUESS_S = {True: 0.01, False: 0.3}  # by whether the cell's programs are built


class Costs:
    def __init__(self) -> None:
        self._built: set[Hashable] = set()
        self._spent_s = {built: deque([guess], _REMEMBERED) for built, guess in _FIRST_GUESS_S.items()}
        self._mean_s = dict(_FIRST_GUESS_S)
        self._launch_s: dict[Problem, float] = {}

    def overhead(self, problem: Problem, candidate: Candidate) -> float:
        tuning_s = (LAUNCHES - PRICED_RUNS) * self._launch_s.get(problem, 0)
        return tuning_s + self._mean_s[_build_key(problem, candidate) in self._built]

    def note(self, cell: Cell, seconds: float) -> None:
        if isinstance(cell.result, Timing):
            key = _build_key(cell.problem, Candidate(cell.candidate))
            launch_s, samples = cell.time_us / 1e6, len(cell.result.samples_us)
            self._launch_s[cell.problem] = min(self._launch_s.get(cell.problem, launch_s), launch_s)
            built = key in self._built
            self._spent_s[built].append(max(seconds - launch_s * (LAUNCHES if samples > 1 else 2), 0))
            self._mean_s[built] = fmean(self._spent_s[built])
            self._built.add(key)


def _build_key(problem: Problem, candidate: Candidate) -> Hashable:
    """8-bit kernels have the shape compiled in. Float ones have only its ragged edges, unless on images."""
    config = candidate.config
    if not config or problem.dtype == "qasymm8" or config.export_cl_image:
        return problem, candidate
    return problem.dtype, clamp(config, problem), problem.m % config.m0, problem.n % config.n0
