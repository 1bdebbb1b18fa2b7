"""One command queue, with what `matmul` keeps for it: a memory pool and the operators made so far."""

import math
import threading
from functools import partial
from typing import Any, cast
from weakref import WeakValueDictionary

import numpy as np
import pyopencl as cl
from pyopencl.array import Array
from pyopencl.tools import ImmediateAllocator, MemoryPool

from mlgo.errors import MlgoError
from mlgo.gemm.config import Config
from mlgo.opencl.driver.context import Context
from mlgo.opencl.driver.operator import Allocator, Gemm
from mlgo.opencl.plan.launch import Launch
from mlgo.opencl.plan.layout import round_up
from mlgo.opencl.plan.plan import Unrunnable, make_plan
from mlgo.opencl.plan.space import default
from mlgo.runtime.matmul.signature import Shape, Signature

_OPERATORS = 1024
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
        self._gemms: dict[tuple[object, ...], tuple[Config, Gemm]] = {}
        self._arrays: dict[tuple[Shape, np.dtype[Any]], dict[str, Any]] = {}

    def gemm(self, signature: Signature, config: Config, launch: str | None, requantize: bool) -> Gemm:
        found = self._gemms.get(key := (signature, launch, requantize))
        if found and (found[0] is config or found[0] == config):
            return found[1]
        if len(self._gemms) >= _OPERATORS:
            self._gemms.clear()
            self._arrays.clear()
        if self._pool.managed_bytes > self.context.device.memory_bytes // 8:
            self._pool.free_held()
        problem = signature.problem
        device = self.context.device_for(problem.dtype)
        plan = partial(make_plan, device, problem, shared_rhs=signature.shared_rhs, requantize=requantize)
        try:
            try:
                chosen = plan(config, Launch.parse(launch) if launch else None)
            except Unrunnable:  # a choice made with no device open, or for another than this queue's
                chosen = plan(default(problem.dtype, cpu=device.kind == "CPU"))
        except Unrunnable as reason:
            raise MlgoError(f"{problem} is too large for {device.name}: {reason}") from None
        self._gemms[key] = config, (gemm := Gemm(self.context, chosen))
        return gemm

    def dense(self, array: Any, shape: Shape, allocate: Allocator, *, copy: bool = False) -> cl.Buffer:
        """`array`, broadcast to `shape` and row-major: in its own buffer if that will do."""
        if not isinstance(array, Array):
            host = np.ascontiguousarray(np.broadcast_to(array, shape), array.dtype.newbyteorder("="))
            buffer = allocate(host.nbytes)
            cl.enqueue_copy(self.queue, buffer, host)
            return buffer
        data = cast(cl.Buffer, array.base_data)
        if array.flags.c_contiguous and not array.offset and array.size == math.prod(shape) and not copy:
            return data
        if len(shape) > _AXES:
            raise ValueError(f"a pyopencl array that is not contiguous may have at most {_AXES} axes")
        count, item = math.prod(shape), array.dtype.itemsize
        view = np.zeros(4 + 2 * _AXES, np.int64)
        view[: 4 + len(shape)] = count, array.offset, item, len(shape), *reversed(shape)
        strides = [stride * (size > 1) for size, stride in zip(array.shape, array.strides, strict=True)]
        view[4 + _AXES : 4 + _AXES + len(strides)] = strides[::-1]
        buffer, grid = allocate(count * item), (round_up(count, _GATHER_GROUP),)
        with self.context.gather_lock:
            self.context.gather(self.queue, grid, (_GATHER_GROUP,), data, buffer, view, wait_for=array.events)
        return buffer

    def array(self, shape: Shape, dtype: np.dtype[Any], data: cl.Buffer, event: cl.Event) -> Array:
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
