"""Empties a GPU's cache by reading. Writing would leave lines that the next kernel must first write back."""

import numpy as np
import pyopencl as cl

from mlgo.opencl.driver.context import Context

CACHE_BYTES = 64 << 20  # about the largest: NVIDIA's driver does not report its last level
_MOST_MEMORY_SHARE = 1 / 32  # a GPU with little memory has a small cache too
_SOURCE = """kernel void sweep(global uint4 *words) {
    if (any(words[get_global_id(0)] != 0)) *words = 0;  // never, but the compiler cannot know
}"""


class CacheSweeper:
    def __init__(self, context: Context) -> None:
        size = min(2 * CACHE_BYTES, int(context.device.memory_bytes * _MOST_MEMORY_SHARE) >> 20 << 20)
        self._queue, self._grid = context.queue, (size // 16,)
        self._words = cl.Buffer(context.cl, cl.mem_flags.READ_WRITE, size)
        cl.enqueue_fill_buffer(self._queue, self._words, np.zeros(1, np.uint32), 0, size)
        self._kernel = cl.Kernel(context.build(_SOURCE), "sweep")
        self._kernel.set_arg(0, self._words)

    def __call__(self) -> list[cl.Event]:
        return [cl.enqueue_nd_range_kernel(self._queue, self._kernel, self._grid, None)]
