"""Weights that are not in a GPU's cache, as a network's are not.

A sweep empties the cache, and each run then reads a buffer that no run has read since. They are buffers of
their own, since NVIDIA's driver takes a millisecond to launch a kernel on one of many sub-buffers.
"""

from collections import Counter, defaultdict

import numpy as np
import pyopencl as cl

from mlgo.opencl.driver.context import Context
from mlgo.opencl.timing.operands import TestOperands

_CACHE_BYTES = 64 << 20  # about the largest: NVIDIA's driver does not report its last level
_MOST_MEMORY_SHARE = 1 / 64  # a GPU with little memory has a small cache too
_SIZES = 5  # of buffer, each a quarter of the one before
_SOURCE = """kernel void sweep(global uint4 *words) {
    if (any(words[get_global_id(0)] != 0)) *words = 0;  // never, but the compiler cannot know
}"""


class ColdWeights:
    def __init__(self, context: Context, operands: TestOperands) -> None:
        self.cache_bytes = min(
            _CACHE_BYTES, int(context.device.memory_bytes * _MOST_MEMORY_SHARE) >> 20 << 20
        )
        self._context, self._operands, self._dtype = context, operands, ""
        self._zeros = cl.Buffer(context.cl, cl.mem_flags.READ_WRITE, 2 * self.cache_bytes)
        cl.enqueue_fill_buffer(context.queue, self._zeros, np.zeros(1, np.uint32), 0, self._zeros.size)
        self._sweep = cl.Kernel(context.build(_SOURCE), "sweep")
        self._sweep.set_arg(0, self._zeros)
        self._sizes = [self.cache_bytes >> 2 * step for step in reversed(range(_SIZES))]
        self._buffers: dict[int, list[cl.Buffer]] = defaultdict(list)  # by size
        self._taken = Counter[int]()

    def sweep(self) -> list[cl.Event]:
        """By reading. Writing would leave lines that the next kernel must first write back."""
        return [cl.enqueue_nd_range_kernel(self._context.queue, self._sweep, (self._zeros.size // 16,), None)]

    def renew(self, dtype: str) -> None:
        """Hand out all the buffers again, for runs that will follow a new sweep."""
        self._taken.clear()
        if dtype != self._dtype:
            self._buffers.clear()
            self._dtype = dtype

    def take(self, least_bytes: int, count: int) -> list[cl.Buffer]:
        """Empty if so many of that size are taken that more would waste memory."""
        size = next(size for size in self._sizes if size >= least_bytes)
        buffers, start = self._buffers[size], self._taken[size]
        if start and (start + count) * size > 2 * self.cache_bytes:
            return []
        while len(buffers) < start + count:
            buffers.append(cl.Buffer(self._context.cl, cl.mem_flags.READ_WRITE, size))
            self._operands.fill(buffers[-1], self._dtype)
        self._taken[size] += count
        return buffers[start : start + count]
