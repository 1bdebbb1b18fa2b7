"""Weights that are not in a GPU's cache, as a network's are not.

A sweep empties the cache, and each run then reads a buffer that no run has read since. They are not
sub-buffers of one, on which NVIDIA's driver can take a millisecond to launch a kernel.
"""

import numpy as np
import pyopencl as cl

from mlgo.opencl.driver.context import Context
from mlgo.opencl.timing.operands import TestOperands

_CACHE_BYTES = 64 << 20  # about the largest: NVIDIA's driver does not report its last level
_MOST_MEMORY_SHARE = 1 / 64  # a GPU with little memory has a small cache too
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
        self._buffers: list[cl.Buffer] = []
        self._taken = 0

    def sweep(self) -> list[cl.Event]:
        """By reading. Writing would leave lines that the next kernel must first write back."""
        return [cl.enqueue_nd_range_kernel(self._context.queue, self._sweep, (self._zeros.size // 16,), None)]

    def renew(self, dtype: str) -> None:
        """Hand out all the buffers again, for runs that will follow a new sweep."""
        self._taken = 0
        if dtype != self._dtype:
            self._buffers, self._dtype = [], dtype

    def take(self) -> cl.Buffer:
        """One as large as the cache."""
        if self._taken == len(self._buffers):
            self._buffers.append(cl.Buffer(self._context.cl, cl.mem_flags.READ_WRITE, self.cache_bytes))
            self._operands.fill(self._buffers[-1], self._dtype)
        self._taken += 1
        return self._buffers[self._taken - 1]
