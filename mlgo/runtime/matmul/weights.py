"""A right operand that stays on the device."""

import threading
from typing import Any

import numpy as np
import pyopencl as cl

from mlgo.errors import MlgoError
from mlgo.opencl.driver.operator import Gemm, Packed
from mlgo.runtime.matmul.signature import ArrayShape
from mlgo.runtime.matmul.stream import Stream
from mlgo.runtime.quantized import Quantized

_PACKINGS = 8  # kept at once; each is as large as the weights


class Weights:
    """What `Predictor.prepare` returns. It holds a copy, so editing the original does not change it."""

    def __init__(
        self, stream: Stream, values: Any, quantized: Quantized | None, real_type: np.dtype[Any]
    ) -> None:
        self.shape: ArrayShape = values.shape
        self.dtype: np.dtype[Any] = values.dtype.newbyteorder("=")
        self.real_type = real_type  # before `convert_to_uint8`
        self.quantized = quantized and Quantized(np.empty(0, np.uint8), quantized.scale, quantized.zero_point)
        self._lock = threading.Lock()
        self._home: Stream | None = stream
        self._copies: dict[tuple[cl.Context, ArrayShape], cl.Buffer] = {}
        self._packings: dict[object, Packed] = {}
        if values.size:
            self._copies[stream.context.cl, self.shape] = stream.dense(
                values, self.shape, stream.fresh, copy=True
            )
            stream.queue.finish()

    def packed(
        self, stream: Stream, gemm: Gemm, shape: ArrayShape, reuse: bool
    ) -> tuple[Packed, list[cl.Event]]:
        """As `gemm` reads them when broadcast to `shape`, with the events of any packing done now."""
        key = stream.context, shape, gemm.plan.rhs
        if packed := self._packings.get(key):
            return packed, []
        with self._lock:
            packed = gemm.pack_rhs(
                stream.queue, self._copy(stream, shape), stream.fresh if reuse else stream.allocate
            )
            if reuse:
                stream.queue.finish()  # another queue may be the next to read it
                if len(self._packings) >= _PACKINGS:
                    del self._packings[next(iter(self._packings))]
                self._packings[key] = packed
        return packed, packed.events

    def release(self) -> None:
        with self._lock:
            self._home, self._copies, self._packings = None, {}, {}

    def _copy(self, stream: Stream, shape: ArrayShape) -> cl.Buffer:
        if self._home is None:
            raise MlgoError("these weights went with the Predictor that prepared them, which is closed")
        key = stream.context.cl, shape
        if key not in self._copies:  # another context, or a broadcast: once, by the host
            host = np.empty(self.shape, self.dtype)
            cl.enqueue_copy(self._home.queue, host, self._copies[self._home.context.cl, self.shape])
            self._copies[key] = stream.dense(host, shape, stream.fresh)
        return self._copies[key]
