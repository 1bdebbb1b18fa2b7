"""Operands to time a problem on, and the values that their product must have.

Float operands are small whole numbers. Every partial sum is then exact, in any order and in half as in
float, so a right product matches the host's to the bit and the check needs no tolerance.
"""

from functools import cache
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from mlgo.gemm.problem import Problem
from mlgo.opencl.driver.context import Context
from mlgo.opencl.driver.dtypes import INPUT_TYPES, OUTPUT_TYPES
from mlgo.opencl.plan.job import KernelJob, Quantization

Indices = NDArray[np.int64]

TEST_JOB = KernelJob(quantization=Quantization(lhs_zero=119, rhs_zero=131))
_PERIOD = 1_000_003  # after which an operand repeats: a prime, so that no wrong stride meets the same values
_LHS, _RHS = range(2)
_DOUBLED_BYTES = 256 << 20  # a smaller buffer grows to twice what is asked, since allocating is slow


class TestOperands:
    """Every problem of a type reads the start of the same two buffers, so a new one costs no upload."""

    def __init__(self, context: Context) -> None:
        self._context = context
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
        """One period is uploaded, and the device copies it along."""
        queue, period = (
            self._context.queue,
            _period(side, dtype)[:_PERIOD].astype(INPUT_TYPES[dtype]).view(np.uint8),
        )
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


def product(problem: Problem, batch: int, rows: Indices, columns: Indices) -> NDArray[Any]:
    """The values of one batch of the product, where `rows` and `columns` cross."""
    (m, n, k, _), dtype = problem.shape, problem.dtype
    wide, zeros = (np.float64, TEST_JOB.quantization[:2]) if dtype == "qasymm8" else (np.float32, (0, 0))
    depths = np.arange(k)
    lhs: NDArray[Any] = _values(_LHS, dtype, (batch * m + rows) * k, depths).astype(wide) - zeros[_LHS]
    rhs: NDArray[Any] = _values(_RHS, dtype, (batch * k + depths) * n, columns).astype(wide) - zeros[_RHS]
    return (lhs @ rhs).astype(np.int64).astype(OUTPUT_TYPES[dtype])  # type: ignore[no-any-return]


def _values(side: int, dtype: str, starts: Indices, offsets: Indices) -> NDArray[Any]:
    """Of an operand, at each start plus each offset."""
    return _period(side, dtype)[(starts % _PERIOD)[:, None] + offsets % _PERIOD]  # type: ignore[no-any-return]


@cache
def _period(side: int, dtype: str) -> NDArray[Any]:
    """Twice over, so that the sum of two places in it needs no second remainder."""
    low, high = (0, 256) if dtype == "qasymm8" else (-3, 4)
    return np.tile(np.random.default_rng(side).integers(low, high, _PERIOD, np.int16), 2)
