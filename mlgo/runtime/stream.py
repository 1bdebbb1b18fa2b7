"""What `matmul` keeps on a device: contexts, a memory pool for each queue, and prepared weights."""

import math
import threading
import warnings
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray
from pyopencl.array import Array
from pyopencl.tools import DeferredAllocator, MemoryPool

from mlgo.errors import MlgoError
from mlgo.opencl.commands import Enqueued, KernelRun, enqueue
from mlgo.opencl.context import Context
from mlgo.opencl.gemm import Allocator, Gemm, Packed, Workspace
from mlgo.opencl.layout import KernelJob, Quantization, round_up
from mlgo.runtime import ordering
from mlgo.runtime.quantized import Quantized, flip
from mlgo.runtime.sources import Choice

_DECISIONS = 1024
_POOL_SHARE = 1 / 8  # of the device's memory, past which idle buffers are freed
_AXES, _GATHER_GROUP = 8, 64  # as many axes as kernels/gather.cl takes

# Predictors share a context and its programs, which last as long as one of them uses it.
_contexts: WeakValueDictionary[tuple[cl.Context | None, cl.Device], Context] = WeakValueDictionary()
_contexts_lock = threading.Lock()

_PACKINGS = 8  # kept at once; each is as large as the weights, or twice that


ArrayShape = tuple[int, ...]


class Decision(NamedTuple):
    """What a call runs. The kernels and the profile both follow it."""

    predicted: Choice
    choice: Choice  # what runs: the prediction, unless this device cannot run it
    gemm: Gemm


def shared_context(device: cl.Device, context: cl.Context | None = None) -> Context:
    """The programs of a device, on the caller's `context` or on one of ours."""
    with _contexts_lock:
        if not (found := _contexts.get((context, device))):
            found = _contexts[context, device] = Context(context or cl.Context([device]), device)
        return found


class Pool:
    """Buffers for one queue, which runs in order. So a buffer is reused only after its last use there."""

    def __init__(self, context: cl.Context) -> None:
        self._context = context
        self.buffers = self._new()

    def allocate(self, size: int) -> cl.Buffer:
        return self.buffers.allocate(size)  # type: ignore[return-value]

    def renew(self) -> None:
        """Reuse no buffer given out so far. The driver frees each once no queue has work left on it."""
        old, self.buffers = self.buffers, self._new()
        old.stop_holding()

    def _new(self) -> MemoryPool:
        # pyopencl warns unless each allocation is also a command on the queue. But NVIDIA's driver crashes on
        # such a command if the queue is waiting for a user event.
        with warnings.catch_warnings(action="ignore"):
            return MemoryPool(DeferredAllocator(self._context))


class Stream:
    """One command queue, with its memory pool and the decisions made so far."""

    def __init__(
        self, context: Context, given: cl.CommandQueue | None, *, pooled: bool, profiling: bool
    ) -> None:
        """The kernels run on the caller's `given` queue if it runs in order, and else on one of our own."""
        self.context, self._given = context, given
        self.queue = given if given and ordering.in_order(given) else context.new_queue(profiling=profiling)
        self.lock = ordering.lock_of(self.queue)
        self.workspace = Workspace(context)
        self._pool = Pool(context.cl)
        # Products on a queue that does not run in order could be read at any time.
        pooled = pooled and given in (None, self.queue)
        self.fresh: Allocator = partial(cl.Buffer, context.cl, cl.mem_flags.READ_WRITE)
        self.allocate: Allocator = self._pool.allocate if pooled else self.fresh
        self._origin = ordering.Origin({self.queue}, self._pool.renew if pooled else None)
        self.decisions: dict[object, Decision] = {}  # by the signature of a call
        self._arrays: dict[tuple[ArrayShape, np.dtype[Any]], dict[str, Any]] = {}

    def remember(self, key: object, decision: Decision) -> Decision:
        """Keep the decision for a new shape, and let go of what old ones have piled up."""
        if len(self.decisions) >= _DECISIONS:
            self.decisions.clear()
            self._arrays.clear()
        if self._pool.buffers.managed_bytes > _POOL_SHARE * self.context.device.memory_bytes:
            self._pool.buffers.free_held()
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
        """An array over `data`. It copies an earlier one: `Array` takes 40 us to check its arguments."""
        if (fields := self._arrays.get((shape, dtype))) is None:
            first = Array(self._given, shape, dtype, data=data)
            assert first.flags.c_contiguous  # which the copies then need not work out
            fields = self._arrays[shape, dtype] = vars(first) | {"base_data": None}
        array = object.__new__(ordering.Product)
        array.__dict__ = own = fields.copy()
        own["base_data"], own["events"] = data, [event]
        data.mlgo_history = self._origin  # type: ignore[attr-defined]
        return array

    def close(self) -> None:
        self.queue.finish()
        self._pool.renew()


def _dense(array: Any, shape: ArrayShape) -> Any:
    return np.ascontiguousarray(np.broadcast_to(array, shape), array.dtype.newbyteorder("="))


class Weights:
    """What `Predictor.prepare` returns. It holds a copy, so editing the original does not change it."""

    def __init__(
        self, stream: Stream, values: Any, quantized: Quantized | None, real_type: np.dtype[Any]
    ) -> None:
        self.shape: ArrayShape = values.shape
        self.dtype: np.dtype[Any] = values.dtype.newbyteorder("=")
        self.real_type = real_type  # before `convert_to_uint8`
        self._lock = threading.Lock()
        self._home: Stream | None = stream
        self._copies: dict[tuple[cl.Context, ArrayShape], cl.Buffer] = {}
        self._packings: dict[object, Packed] = {}
        self._scales: dict[cl.Context, cl.Buffer] = {}
        outline = SimpleNamespace(shape=self.shape, dtype=self.dtype)  # in place of the values
        self.quantized = quantized and Quantized(outline, quantized.scale, quantized.zero_point)
        if values.size:
            self._copies[stream.context.cl, self.shape] = _copy_of(values, stream)

    def packed(self, stream: Stream, gemm: Gemm, shape: ArrayShape, reuse: bool) -> tuple[Packed, Enqueued]:
        """The weights as `gemm` reads them, broadcast to `shape`, and what ran now. `reuse` keeps them."""
        key = stream.context, shape, gemm.plan.rhs
        if packed := self._packings.get(key):
            return packed, []
        with self._lock:
            job = KernelJob(quantization=Quantization(rhs_flip=flip(self.dtype)))
            packed = gemm.pack_rhs(self._copy(stream, shape), job, stream.fresh if reuse else stream.allocate)
            if not reuse:
                return packed, []
            events = enqueue(stream.queue, packed.commands)
            stream.queue.finish()  # another queue may be the next to read it
            if len(self._packings) >= _PACKINGS:
                del self._packings[next(iter(self._packings))]
            self._packings[key] = kept = packed._replace(commands=[])
        return kept, list(zip(packed.commands, events, strict=True))

    def scales(self, stream: Stream, host: NDArray[np.float32]) -> cl.Buffer:
        """The columns' scales, which are `host`, on the device."""
        if stream.context.cl not in self._scales:
            self._scales[stream.context.cl] = stream.constant(host)
        return self._scales[stream.context.cl]

    def release(self) -> None:
        with self._lock:
            self._home, self._copies, self._packings, self._scales = None, {}, {}, {}

    def _copy(self, stream: Stream, shape: ArrayShape) -> cl.Buffer:
        if self._home is None:
            raise MlgoError("these weights went with the Predictor that prepared them, which is closed")
        key = stream.context.cl, shape
        if key not in self._copies:  # another context, or a broadcast: once, by the host
            host = np.empty(self.shape, self.dtype)
            cl.enqueue_copy(self._home.queue, host, self._copies[self._home.context.cl, self.shape])
            self._copies[key] = stream.upload(host, shape, stream.fresh)
        return self._copies[key]


def _copy_of(values: Any, stream: Stream) -> cl.Buffer:
    if not isinstance(values, Array):
        with stream.lock:
            return stream.upload(values, values.shape, stream.fresh)
    buffer, gather = stream.gather(values, values.shape, stream.fresh)
    pending, _ = ordering.before(stream.queue, [values])
    with stream.lock:
        gather.enqueue(stream.queue, pending).wait()
    return buffer
