"""What a GEMM puts on a queue. A command is enqueued with an event, or bound once and then enqueued bare."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from mlgo.opencl.layout import JOB

# Our data types as numpy's.
INPUT_TYPES: dict[str, np.dtype[Any]] = {
    "f32": np.dtype("float32"),
    "f16": np.dtype("float16"),
    "qasymm8": np.dtype("uint8"),
}
OUTPUT_TYPES = INPUT_TYPES | {"qasymm8": np.dtype("int32")}

_MULTIPLY_BUFFERS, _COPY_BUFFERS = 6, 2
_NULL = ctypes.c_void_p.from_param(0)

WorkSizes = tuple[tuple[int, ...], tuple[int, ...]]
"""The global and local sizes of a launch."""
_BareCall = Callable[[], int]
"""Enqueues a command with no event, and returns the driver's status. The command must outlive it."""


class SharedKernel:
    """A built kernel that threads and problems share. It takes buffers, a job, and perhaps local memory."""

    def __init__(self, program: cl.Program, name: str, device: cl.Device, job_bytes: int = JOB.size) -> None:
        self.program, self.name = program, name
        self.cl = kernel = cl.Kernel(program, name)
        self.max_group = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device)
        buffers = _MULTIPLY_BUFFERS if name == "multiply" else _COPY_BUFFERS
        self.takes_scratch = kernel.num_args > buffers + 1
        job = np.dtype(f"V{job_bytes}")  # without its type, pyopencl takes 40 us to find how to pass it
        kernel.set_scalar_arg_dtypes([None] * buffers + [job] + [None] * self.takes_scratch)
        self._lock = threading.Lock()
        self._constants: tuple[Any, ...] = ()

    def enqueue(self, queue: cl.CommandQueue, run: "KernelRun", wait_for: list[cl.Event] | None) -> cl.Event:
        _, (grid, group), buffers, constants = run
        with self._lock:
            if constants == self._constants:  # setting them takes three times as long as enqueuing
                for index, buffer in enumerate(buffers):
                    if buffer is not None:  # else it was None for the same job before
                        self.cl.set_arg(index, buffer)
            else:
                self.cl.set_args(*buffers, *constants)
                self._constants = constants
            return cl.enqueue_nd_range_kernel(queue, self.cl, grid, group, None, wait_for)


class KernelRun(NamedTuple):
    """One launch of a kernel."""

    kernel: SharedKernel
    sizes: WorkSizes
    buffers: tuple[Any, ...]
    constants: tuple[Any, ...]

    def enqueue(self, queue: cl.CommandQueue, wait_for: list[cl.Event] | None = None) -> cl.Event:
        return self.kernel.enqueue(queue, self, wait_for)

    def bind(self, queue: cl.CommandQueue) -> _BareCall:
        own = cl.Kernel(self.kernel.program, self.kernel.name)  # whose arguments then stay
        for index, argument in enumerate((*self.buffers, *self.constants)):
            own.set_arg(index, argument)
        grid, group = self.sizes
        place = ctypes.c_uint.from_param(3), _NULL, _sizes(grid), _sizes(group)
        return _bare(_loader().clEnqueueNDRangeKernel, (queue, own), place)


class ImageCopy(NamedTuple):
    """A copy of a buffer into an image, for a device on which an image cannot view a buffer."""

    buffer: cl.Buffer
    image: cl.Image
    size: tuple[int, int]

    def enqueue(self, queue: cl.CommandQueue, wait_for: list[cl.Event] | None = None) -> cl.Event:
        place = {"offset": 0, "origin": (0, 0), "region": self.size}
        event: cl.Event = cl.enqueue_copy(queue, self.image, self.buffer, wait_for=wait_for, **place)  # type: ignore[call-overload]
        return event

    def bind(self, queue: cl.CommandQueue) -> _BareCall:
        place = ctypes.c_size_t(0), _sizes((0, 0, 0)), _sizes((*self.size, 1))
        return _bare(_loader().clEnqueueCopyBufferToImage, (queue, self.buffer, self.image), place)


Command = KernelRun | ImageCopy
Enqueued = list[tuple[Command, cl.Event]]


def enqueue(
    queue: cl.CommandQueue, commands: Sequence[Command], wait_for: list[cl.Event] | None = None
) -> list[cl.Event]:
    """Enqueue commands on a queue that runs them in order, and return their events."""
    events = []
    for command in commands:
        events.append(command.enqueue(queue, wait_for))
        wait_for = None
    return events


def _bare(function: Callable[..., int], objects: tuple[Any, ...], place: tuple[Any, ...]) -> _BareCall:
    """Bind `function` to pyopencl objects, which it keeps alive. All is converted now, to spare each call."""
    handles = (ctypes.c_void_p.from_param(item.int_ptr) for item in objects)
    call = partial(function, *handles, *place, ctypes.c_uint.from_param(0), _NULL, _NULL)  # no events
    vars(call)["objects"] = objects
    return call


def _sizes(sizes: tuple[int, ...]) -> object:
    return ctypes.byref((ctypes.c_size_t * len(sizes))(*sizes))


@cache
def _loader() -> ctypes.CDLL:
    """The OpenCL loader that pyopencl uses. pyopencl always asks for an event, which costs a GPU 2 us."""
    return ctypes.CDLL(cl._cl.__file__)
