"""One command queue, with what `matmul` keeps for it: a memory pool and the decisions made so far."""

import math
import threading
from functools import partial
from typing import Any, cast
from weakref import WeakValueDictionary

import numpy as np
import pyopencl as cl
from pyopencl.array import Array
from pyopencl.tools import ImmediateAllocator, MemoryPool

from mlgo.opencl.driver.commands import KernelRun
from mlgo.opencl.driver.context import Context
from mlgo.opencl.driver.operator import Allocator
from mlgo.opencl.plan.layout import round_up
from mlgo.runtime.matmul.decision import Decision
from mlgo.runtime.matmul.signature import ArrayShape, Signature

_DECISIONS = 1024
_POOL_SHARE = 1 / 8  # of the device's memory, past which idle buffers are freed
_AXES, _GATHER_GROUP = 8, 64  # as many axes as kernels/gather.cl takes

# Predictors share a context and its programs, which last as long as one of them uses it.
_contexts: WeakValueDictionary[tuple[cl.Context | None, cl.Device], Context] = WeakValueDictionary()
_contexts_lock = threading.Lock()


def shared_context(device: cl.Device, context: cl.Context | None = None) -> Context:
    """On the caller's `context`, or on one of ours."""
    with _contexts_lock:
        if not (found := _contexts.get((context, device))):
            found = _contexts[context, device] = Context(context or cl.Context([device]), device)
        return found


class Stream:
    def __init__(self, context: Context, queue: cl.CommandQueue, pooled: bool) -> None:
        if queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
            raise ValueError("matmul needs a queue that runs its commands in order")
        self.context, self.queue = context, queue
        self.lock = threading.Lock()  # NVIDIA's driver can crash if threads mix their calls on one queue
        # A pool serves one queue, so a buffer is reused only by commands that follow its last use.
        self._pool = MemoryPool(ImmediateAllocator(queue))
        self.fresh: Allocator = partial(cl.Buffer, context.cl, cl.mem_flags.READ_WRITE)
        self.allocate: Allocator = cast(Allocator, self._pool.allocate) if pooled else self.fresh
        self.decisions: dict[Signature, Decision] = {}
        self._arrays: dict[tuple[ArrayShape, np.dtype[Any]], dict[str, Any]] = {}

    def remember(self, key: Signature, decision: Decision) -> Decision:
        """A new shape is the moment to let go of what old ones have piled up."""
        if len(self.decisions) >= _DECISIONS:
            self.decisions.clear()
            self._arrays.clear()
        if self._pool.managed_bytes > _POOL_SHARE * self.context.device.memory_bytes:
            self._pool.free_held()
        self.decisions[key] = decision
        return decision

    def upload(self, array: Any, shape: ArrayShape, allocate: Allocator) -> cl.Buffer:
        """A numpy array, broadcast to `shape` and row-major."""
        host = _dense(array, shape)
        cl.enqueue_copy(self.queue, buffer := allocate(host.nbytes), host)
        return buffer

    def constant(self, array: Any) -> cl.Buffer:
        """A small numpy array, uploaded without waiting for the queue."""
        return cl.Buffer(self.context.cl, cl.mem_flags.COPY_HOST_PTR, hostbuf=_dense(array, array.shape))

    def gather(self, array: Array, shape: ArrayShape, allocate: Allocator) -> tuple[cl.Buffer, KernelRun]:
        """A buffer, and the command that fills it with `array`, broadcast to `shape` and row-major."""
        if len(shape) > _AXES:
            raise ValueError(f"a pyopencl array that is not contiguous may have at most {_AXES} axes")
        count, item = math.prod(shape), array.dtype.itemsize
        view = np.zeros(4 + 2 * _AXES, np.int64)
        view[: 4 + len(shape)] = count, array.offset, item, len(shape), *reversed(shape)
        strides = [stride * (size > 1) for size, stride in zip(array.shape, array.strides, strict=True)]
        view[4 + _AXES : 4 + _AXES + len(strides)] = strides[::-1]
        buffer, sizes = (
            allocate(count * item),
            ((round_up(count, _GATHER_GROUP), 1, 1), (_GATHER_GROUP, 1, 1)),
        )
        return buffer, KernelRun(self.context.gather, sizes, (array.base_data, buffer), (view.tobytes(),))

    def array(self, shape: ArrayShape, dtype: np.dtype[Any], data: cl.Buffer, event: cl.Event) -> Array:
        """A copy of an earlier one of this shape, since `Array` takes 40 us to check its arguments."""
        if (fields := self._arrays.get((shape, dtype))) is None:
            first = Array(self.queue, shape, dtype, data=data)
            assert first.flags.c_contiguous  # which the copies then need not work out
            fields = self._arrays[shape, dtype] = vars(first) | {"base_data": None}
        array = object.__new__(Array)
        array.__dict__ = fields.copy()
        array.base_data, array.events = data, [event]
        return array

    def close(self) -> None:
        self.queue.finish()
        self._pool.stop_holding()


def _dense(array: Any, shape: ArrayShape) -> Any:
    return np.ascontiguousarray(np.broadcast_to(array, shape), array.dtype.newbyteorder("="))
