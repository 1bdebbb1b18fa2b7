"""A right operand that stays on the device."""

import threading
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray
from pyopencl.array import Array

from mlgo.errors import MlgoError
from mlgo.opencl.driver.commands import Enqueued, enqueue
from mlgo.opencl.driver.operator import Gemm, Packed
from mlgo.opencl.plan.job import KernelJob, Quantization
from mlgo.runtime.matmul.signature import ArrayShape
from mlgo.runtime.matmul.stream import Stream
from mlgo.runtime.quantized import Quantized, flip

_PACKINGS = 8  # kept at once; each is as large as the weights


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
        """As `gemm` reads them when broadcast to `shape`, and what ran now. With `reuse`, they are kept."""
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
        """Their columns' scales, which are `host`, on the device."""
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
        return stream.upload(values, values.shape, stream.fresh)
    buffer, gather = stream.gather(values, values.shape, stream.fresh)
    gather.enqueue(stream.queue, values.events).wait()
    return buffer
