"""Operands to time a problem on, and the check of each product against the values that it must have.

Float operands are small whole numbers. Every partial sum is then exact, in any order, so a right product
matches the host's to the bit and the check needs no tolerance.
"""

import struct
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from mlgo.gemm.problem import Problem
from mlgo.opencl.commands import INPUT_TYPES, OUTPUT_TYPES, enqueue
from mlgo.opencl.context import Context
from mlgo.opencl.gemm import Destination, Gemm, Packed, Workspace
from mlgo.opencl.layout import KernelJob, Quantization

_TEST_JOB = KernelJob(quantization=Quantization(lhs_zero=119, rhs_zero=131))
_PERIOD = 1_000_003  # after which an operand repeats: a prime, so that no wrong stride meets the same values
_LHS, _RHS = range(2)
_DOUBLED_BYTES = 256 << 20  # a smaller buffer grows to twice what is asked, since allocating is slow

_ROWS, _COLUMNS = 48, 48
_EDGE = 9  # the last of them, which straddle any work-item's tile
_MOST_DRAWN = 1 << 18  # values of an operand that the host looks up; a very long K gets fewer lines
_PLACES, _GROUP = _ROWS * _COLUMNS, 64
_TAKE_JOB = struct.Struct("4I")  # how many places; the first; where their values go; the bytes of one
_TAKE_SOURCE = """
kernel void take(global uint *out, global uint *places, global uint *found, uint4 job) {
    uint i = get_global_id(0), count = job.x, place = places[job.y + i], poison = 0x7f7f7f7f;
    global ushort *halves = (global ushort *)out;
    if (i >= count) return;
    if (job.w == 2) found[job.z + i] = halves[place], halves[place] = poison;  // a NaN
    else found[job.z + i] = out[place], out[place] = poison;  // a float of 3e38, or an int of 2e9
}"""

Call = Callable[[], list[cl.Event]]
_Indices = NDArray[np.int64]


class _Expected(NamedTuple):
    places: NDArray[np.uint32]  # in the output
    values: NDArray[Any]


class TestOperands:
    """Two buffers whose start every problem of a type reads, so that a new problem costs no upload."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.workspace = Workspace(context)
        self._buffers: dict[str, cl.Buffer] = {}
        self._filled: dict[str, str] = {}  # the data type in each operand

    def lhs(self, problem: Problem) -> cl.Buffer:
        return self._operand("lhs", _LHS, problem.dtype, problem.b * problem.m * problem.k)

    def rhs(self, dtype: str, values: int) -> cl.Buffer:
        return self._operand("rhs", _RHS, dtype, values)

    def output(self, problem: Problem) -> cl.Buffer:
        return self.scratch("out", problem.m * problem.n * problem.b * OUTPUT_TYPES[problem.dtype].itemsize)

    def scratch(self, name: str, size: int) -> cl.Buffer:
        if name not in self._buffers or self._buffers[name].size < size:
            self._buffers.pop(name, None)
            self._filled.pop(name, None)
            roomy = min(2 * size, _DOUBLED_BYTES, self._context.device.max_buffer_bytes)
            self._buffers[name] = cl.Buffer(self._context.cl, cl.mem_flags.READ_WRITE, max(size, roomy))
        return self._buffers[name]

    def fill(self, buffer: cl.Buffer, dtype: str, side: int = _RHS) -> None:
        """Fill a buffer with test values. One period is uploaded, and the device copies it along."""
        queue = self._context.queue
        period = _period(side, dtype)[:_PERIOD].astype(INPUT_TYPES[dtype]).view(np.uint8)
        cl.enqueue_copy(queue, buffer, period[: buffer.size])
        done = len(period)
        while done < buffer.size:
            cl.enqueue_copy(queue, buffer, buffer, dst_offset=done, byte_count=min(done, buffer.size - done))
            done *= 2

    def _operand(self, name: str, side: int, dtype: str, values: int) -> cl.Buffer:
        buffer = self.scratch(name, max(values, _PERIOD) * INPUT_TYPES[dtype].itemsize)
        if self._filled.get(name) != dtype:
            self.fill(buffer, dtype, side)
            self._filled[name] = dtype
        return buffer


class PlanRunner:
    """Runs one plan on the test operands."""

    def __init__(self, context: Context, operands: TestOperands, gemm: Gemm) -> None:
        self.gemm, self.plan, self.problem = gemm, gemm.plan, gemm.plan.problem
        self.out, self._lhs = operands.output(self.problem), operands.lhs(self.problem)
        self._queue, self._operands = context.queue, operands

    def pack(self, name: str = "packed rhs") -> tuple[Packed, list[cl.Event]]:
        """The weights, in the scratch buffer of that name, and the events of packing them."""
        problem = self.problem
        rhs = self._operands.rhs(problem.dtype, problem.b * problem.k * problem.n)
        packed = self.gemm.pack_rhs(rhs, _TEST_JOB, partial(self._operands.scratch, name))
        return packed, enqueue(self._queue, packed.commands)

    def any_weights(self) -> Packed:
        """Weights for a run whose product is not wanted. Its time does not depend on their order."""
        if self.plan.rhs.image:
            return self.pack()[0]
        return Packed(
            self._operands.rhs(self.problem.dtype, self.plan.rhs.values * self.plan.rhs_batches), []
        )

    def call(self, weights: Packed) -> Call:
        """A function that enqueues one run."""
        allocate = partial(self._operands.scratch, "packed lhs")
        target = Destination(self.out, self._operands.workspace)
        commands = self.gemm.multiply(self._lhs, weights, target, _TEST_JOB, allocate)
        return partial(enqueue, self._queue, commands)


class Checker:
    """Checks the products of a batch from one small read.

    After each product, a kernel takes some two thousand of its values and leaves poison in their places, so
    that a value which the next product does not write cannot pass for a right one.
    """

    def __init__(self, context: Context, operands: TestOperands) -> None:
        self._queue, self._operands = context.queue, operands
        self._take = cl.Kernel(context.build(_TAKE_SOURCE), "take")
        self._take.set_scalar_arg_dtypes([None, None, None, np.dtype(f"V{_TAKE_JOB.size}")])

    def begin(self, problems: Sequence[Problem]) -> None:
        """Begin a batch, given the problem of each of its products."""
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
        job = _TAKE_JOB.pack(len(values), self._starts[problem], self._made * _PLACES, values.itemsize)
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
        rows, columns = (
            _sample_indices(m, min(_ROWS // len(batches), most), rng),
            _sample_indices(n, min(_COLUMNS, most), rng),
        )
        places.append(((batch * m + rows)[:, None] * n + columns).ravel())
        values.append(_product(problem, batch, rows, columns).ravel())
    return _Expected(np.concatenate(places).astype(np.uint32), np.concatenate(values))


def _sample_indices(size: int, count: int, rng: np.random.Generator) -> _Indices:
    """Up to `count` indices: the first, the last few, and others anywhere."""
    if size <= count:
        return np.arange(size)
    return np.unique([0, *rng.integers(size, size=count - _EDGE - 1), *range(size - _EDGE, size)])


def _product(problem: Problem, batch: int, rows: _Indices, columns: _Indices) -> NDArray[Any]:
    """The values of one batch of the product, where `rows` and `columns` cross."""
    (m, n, k, _), dtype = problem.shape, problem.dtype
    wide, zeros = (np.float64, _TEST_JOB.quantization[:2]) if dtype == "qasymm8" else (np.float32, (0, 0))
    depths = np.arange(k)
    lhs: NDArray[Any] = _values(_LHS, dtype, (batch * m + rows) * k, depths).astype(wide) - zeros[_LHS]
    rhs: NDArray[Any] = _values(_RHS, dtype, (batch * k + depths) * n, columns).astype(wide) - zeros[_RHS]
    return (lhs @ rhs).astype(np.int64).astype(OUTPUT_TYPES[dtype])  # type: ignore[no-any-return]


def _values(side: int, dtype: str, starts: _Indices, offsets: _Indices) -> NDArray[Any]:
    """The values of an operand, at each start plus each offset."""
    return _period(side, dtype)[(starts % _PERIOD)[:, None] + offsets % _PERIOD]  # type: ignore[no-any-return]


@cache
def _period(side: int, dtype: str) -> NDArray[Any]:
    """An operand's period, twice over, so that the sum of two places in it needs no second remainder."""
    low, high = (0, 256) if dtype == "qasymm8" else (-3, 4)
    return np.tile(np.random.default_rng(side).integers(low, high, _PERIOD, np.int16), 2)
