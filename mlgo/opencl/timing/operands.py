"""Operands to time a problem on, and the check of their product.

Float operands are small whole numbers. Every partial sum is then exact, in any order and in half as in
float, so a right product matches the host's to the bit and the check needs no tolerance.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from mlgo.gemm.problem import Problem
from mlgo.opencl.driver.context import Context
from mlgo.opencl.driver.dtypes import INPUT_TYPES, OUTPUT_TYPES
from mlgo.opencl.plan.job import KernelJob, Quantization

TEST_JOB = KernelJob(quantization=Quantization(lhs_zero=119, rhs_zero=131))
_PERIOD = 1_000_003  # a prime, so that no wrong stride lands on the same values
_CHECKED_VALUES = 1 << 15  # in each of three bands of rows: the first, some in the middle, the last
_POISON = np.array([0x7F], np.uint8)  # makes a NaN, a float of 3e38 or an int of 2e9


@dataclass(frozen=True, slots=True)
class _Band:
    offset: int  # bytes into the output
    values: NDArray[Any]


class TestOperands:
    """Every problem of a type reads the start of the same two buffers, so a new one costs no upload."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._dtype = ""
        self._host: dict[str, NDArray[Any]] = {}
        self._buffers: dict[str, cl.Buffer] = {}
        self._bands = lru_cache(maxsize=512)(self._expect)

    def buffers(self, problem: Problem) -> tuple[cl.Buffer, cl.Buffer]:
        """The left and the right operand."""
        if problem.dtype != self._dtype:
            self._dtype, self._host = problem.dtype, {}
        for seed, (side, rows) in enumerate((("lhs", problem.m), ("rhs", problem.n))):
            if len(self._host.get(side, ())) < (count := rows * problem.k * problem.b):
                low, high = (0, 256) if problem.dtype == "qasymm8" else (-3, 4)
                block = np.random.default_rng(seed).integers(low, high, _PERIOD)
                values = np.resize(block.astype(INPUT_TYPES[problem.dtype]), max(count, 4 * _PERIOD))
                cl.enqueue_copy(self._context.queue, self.scratch(side, values.nbytes), values)
                self._host[side] = values
        return self._buffers["lhs"], self._buffers["rhs"]

    def scratch(self, name: str, size: int) -> cl.Buffer:
        if name not in self._buffers or self._buffers[name].size < size:
            self._buffers.pop(name, None)
            self._buffers[name] = cl.Buffer(self._context.cl, cl.mem_flags.READ_WRITE, size)
        return self._buffers[name]

    def copy_of_rhs(self, problem: Problem, name: str) -> cl.Buffer:
        size = problem.k * problem.n * problem.b * INPUT_TYPES[problem.dtype].itemsize
        cl.enqueue_copy(
            self._context.queue, copy := self.scratch(name, size), self._buffers["rhs"], byte_count=size
        )
        return copy

    @property
    def output(self) -> cl.Buffer:
        return self._buffers["out"]

    def poisoned_output(self, problem: Problem) -> cl.Buffer:
        """An output in which a value left unwritten cannot pass for a right one."""
        size = problem.m * problem.n * problem.b * OUTPUT_TYPES[problem.dtype].itemsize
        out = self.scratch("out", size)
        for band in self._bands(problem):
            cl.enqueue_fill_buffer(self._context.queue, out, _POISON, band.offset, band.values.nbytes)
        return out

    def mistake(self, problem: Problem) -> str | None:
        """What is wrong with the output, or None."""
        for band in self._bands(problem):
            found = np.empty_like(band.values)
            cl.enqueue_copy(self._context.queue, found, self.output, src_offset=band.offset)
            if (wrong := np.flatnonzero(found != band.values)).size:
                row, col = divmod(band.offset // found.itemsize + int(at := wrong[0]), problem.n)
                return f"row {row}, column {col} is {found.flat[at]}, not {band.values.flat[at]}"
        return None

    def _expect(self, problem: Problem) -> list[_Band]:
        m, n, k, b = problem.shape
        lhs = self._host["lhs"][: b * m * k].reshape(b, m, k)
        rhs = self._host["rhs"][: b * k * n].reshape(b, k, n)
        # Nine rows straddle any tile. More than that only while the host's arithmetic stays cheap.
        rows = min(m, max(9, min(_CHECKED_VALUES // n, (1 << 22) // (n * k))))
        starts = dict.fromkeys(((0, 0), (b // 2, (m - rows) * 3 // 7), (b - 1, m - rows)))
        size = OUTPUT_TYPES[problem.dtype].itemsize
        return [
            _Band(
                (batch * m + row) * n * size,
                _product(lhs[batch, row : row + rows], rhs[batch], problem.dtype),
            )
            for batch, row in starts
        ]


def _product(a: NDArray[Any], b: NDArray[Any], dtype: str) -> NDArray[Any]:
    wide, zeros = (np.float64, TEST_JOB.quantization[:2]) if dtype == "qasymm8" else (np.float32, (0, 0))
    left: NDArray[Any] = a.astype(wide) - zeros[0]
    width = max(1, (1 << 24) // len(b))  # which bounds the widened copy
    parts = [left @ (b[:, at : at + width].astype(wide) - zeros[1]) for at in range(0, b.shape[1], width)]
    return np.hstack(parts).astype(np.int64).astype(OUTPUT_TYPES[dtype])
