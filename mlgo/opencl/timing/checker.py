"""Checks the products of a batch from one small read.

After each product, a kernel takes some two thousand of its values and leaves poison in their places, so
that a value which the next product does not write cannot pass for a right one.
"""

import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from mlgo.gemm.problem import Problem
from mlgo.opencl.driver.context import Context
from mlgo.opencl.timing.operands import Indices, TestOperands, product
from mlgo.opencl.timing.runner import Call

_ROWS, _COLUMNS = 48, 48
_EDGE = 9  # the last of them, which straddle any work-item's tile
_MOST_DRAWN = 1 << 18  # values of an operand that the host looks up; a very long K gets fewer lines
_PLACES, _GROUP = _ROWS * _COLUMNS, 64
_JOB = struct.Struct("4I")  # how many places; the first; where their values go; the bytes of one
_SOURCE = """
kernel void take(global uint *out, global uint *places, global uint *found, uint4 job) {
    uint i = get_global_id(0), count = job.x, place = places[job.y + i], poison = 0x7f7f7f7f;
    global ushort *halves = (global ushort *)out;
    if (i >= count) return;
    if (job.w == 2) found[job.z + i] = halves[place], halves[place] = poison;  // a NaN
    else found[job.z + i] = out[place], out[place] = poison;  // a float of 3e38, or an int of 2e9
}"""


class _Expected(NamedTuple):
    places: NDArray[np.uint32]  # in the output
    values: NDArray[Any]


class Checker:
    def __init__(self, context: Context, operands: TestOperands) -> None:
        self._queue, self._operands = context.queue, operands
        self._take = cl.Kernel(context.build(_SOURCE), "take")
        self._take.set_scalar_arg_dtypes([None, None, None, np.dtype(f"V{_JOB.size}")])

    def begin(self, problems: Sequence[Problem]) -> None:
        """A batch, with the problem of each of its products."""
        self._problems, self._made = problems, 0
        self._poisoned: tuple[Problem, cl.Buffer] | None = None
        self._starts = {problem: row * _PLACES for row, problem in enumerate(dict.fromkeys(problems))}
        places = np.zeros(len(self._starts) * _PLACES, np.uint32)
        for problem, start in self._starts.items():
            own = _expected(problem).places
            places[start : start + len(own)] = own
        self._places = self._operands.scratch("places", places.nbytes)
        self._found = self._operands.scratch("found", len(problems) * _PLACES * places.itemsize)
        cl.enqueue_copy(self._queue, self._places, places)

    def run(self, call: Call, out: cl.Buffer) -> list[cl.Event]:
        """Make the batch's next product, and return its events."""
        if self._poisoned != (target := (self._problems[self._made], out)):
            self._take_values(*target)
        events = call()
        self._take_values(*target)
        self._poisoned, self._made = target, self._made + 1
        return events

    def mistakes(self) -> list[str | None]:
        """What is wrong with each product, or None."""
        words = np.empty((len(self._problems), _PLACES), np.uint32)
        cl.enqueue_copy(self._queue, words, self._found)
        return list(map(_mistake, self._problems, words))

    def _take_values(self, problem: Problem, out: cl.Buffer) -> None:
        values = _expected(problem).values
        job = _JOB.pack(len(values), self._starts[problem], self._made * _PLACES, values.itemsize)
        self._take(self._queue, (_PLACES,), (_GROUP,), out, self._places, self._found, job)


def _mistake(problem: Problem, words: NDArray[np.uint32]) -> str | None:
    places, values = _expected(problem)
    found = words[: len(values)].astype(f"u{values.itemsize}", copy=False).view(values.dtype)
    if not (wrong := found != values).any():
        return None
    row, column = divmod(int(places[first := wrong.argmax()]), problem.n)
    return f"row {row}, column {column} is {found[first]}, not {values[first]}"


@lru_cache(maxsize=2048)
def _expected(problem: Problem) -> _Expected:
    m, n, k, b = problem.shape
    rng, most = np.random.default_rng(problem.shape), max(_MOST_DRAWN // k, _EDGE + 1)
    batches = sorted({0, b // 2, b - 1})
    places, values = [], []
    for batch in batches:
        rows, columns = _some(m, min(_ROWS // len(batches), most), rng), _some(n, min(_COLUMNS, most), rng)
        places.append(((batch * m + rows)[:, None] * n + columns).ravel())
        values.append(product(problem, batch, rows, columns).ravel())
    return _Expected(np.concatenate(places).astype(np.uint32), np.concatenate(values))


def _some(size: int, count: int, rng: np.random.Generator) -> Indices:
    """Up to `count` indices: the first, the last few, and others anywhere."""
    if size <= count:
        return np.arange(size)
    return np.unique([0, *rng.integers(size, size=count - _EDGE - 1), *range(size - _EDGE, size)])
