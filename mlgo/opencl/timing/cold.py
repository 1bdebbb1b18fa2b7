"""Weights that are not in a GPU's cache, as a network's are not.

A sweep empties the cache, and each run then reads a stretch of one large buffer that no run has read since.
"""

import numpy as np
import pyopencl as cl

from mlgo.opencl.driver.context import Context
from mlgo.opencl.timing.operands import TestOperands

_CACHE_BYTES = 64 << 20  # about the largest: NVIDIA's driver does not report its last level
_MOST_MEMORY_SHARE = 1 / 64  # a GPU with little memory has a small cache too
_SLOT_BYTES = 1 << 20
_SOURCE = """kernel void sweep(global uint4 *words) {
    if (any(words[get_global_id(0)] != 0)) *words = 0;  // never, but the compiler cannot know
}"""


class ColdWeights:
    def __init__(self, context: Context, operands: TestOperands, runs: int) -> None:
        """There is room for so many `runs` on the largest weights that the cache holds."""
        share = int(context.device.memory_bytes * _MOST_MEMORY_SHARE) // _SLOT_BYTES * _SLOT_BYTES
        self.cache_bytes = min(_CACHE_BYTES, share)
        self._queue, self._operands, self._dtype = context.queue, operands, ""
        self._zeros = cl.Buffer(context.cl, cl.mem_flags.READ_WRITE, 2 * self.cache_bytes)
        cl.enqueue_fill_buffer(self._queue, self._zeros, np.zeros(1, np.uint32), 0, self._zeros.size)
        self._sweep = cl.Kernel(context.build(_SOURCE), "sweep")
        self._sweep.set_arg(0, self._zeros)
        self._weights = cl.Buffer(context.cl, cl.mem_flags.READ_WRITE, runs * self.cache_bytes)
        self._stretches: dict[int, cl.Buffer] = {}  # each from its slot to the end
        self._free = 0

    def sweep(self) -> list[cl.Event]:
        """By reading. Writing would leave lines that the next kernel must first write back."""
        return [cl.enqueue_nd_range_kernel(self._queue, self._sweep, (self._zeros.size // 16,), None)]

    def renew(self, dtype: str) -> None:
        """Hand out all the weights again, for runs that will follow a new sweep."""
        self._free = 0
        if dtype != self._dtype:
            self._operands.fill(self._weights, dtype)
            self._dtype = dtype

    def has_room(self, size: int, runs: int) -> bool:
        return self._free + runs * _whole_slots(size) <= self._weights.size

    def take(self, size: int) -> cl.Buffer:
        start, self._free = self._free, self._free + _whole_slots(size)
        if start not in self._stretches:
            self._stretches[start] = self._weights.get_sub_region(start, self._weights.size - start)
        return self._stretches[start]


def _whole_slots(size: int) -> int:
    return -(-size // _SLOT_BYTES) * _SLOT_BYTES
