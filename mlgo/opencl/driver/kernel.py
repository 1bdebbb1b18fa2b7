"""A built kernel that threads and problems can share."""

import threading
from typing import Any

import numpy as np
import pyopencl as cl

from mlgo.opencl.plan.plan import JOB

WorkSizes = tuple[tuple[int, ...], tuple[int, ...] | None]
"""Global and local."""


class SharedKernel:
    """Its arguments are some buffers, then a job, and then for the multiply its local memory."""

    def __init__(self, kernel: cl.Kernel, device: cl.Device) -> None:
        self.cl = kernel
        self.max_group = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device)
        job = np.dtype(f"V{JOB.size}")  # without its type, pyopencl takes 40 us to find how to pass it
        multiplies = kernel.function_name == "multiply"
        kernel.set_scalar_arg_dtypes([None, None, None, job, None] if multiplies else [None, None, job])
        self._lock = threading.Lock()
        self._constants: tuple[Any, ...] = ()

    def enqueue(
        self,
        queue: cl.CommandQueue,
        sizes: WorkSizes,
        buffers: tuple[Any, ...],
        constants: tuple[Any, ...],
        wait_for: list[cl.Event] | None,
    ) -> cl.Event:
        with self._lock:
            if constants == self._constants:  # setting them takes three times as long as enqueuing
                for index, buffer in enumerate(buffers):
                    self.cl.set_arg(index, buffer)
            else:
                self.cl.set_args(*buffers, *constants)
                self._constants = constants
            return cl.enqueue_nd_range_kernel(queue, self.cl, sizes[0], sizes[1], None, wait_for)
