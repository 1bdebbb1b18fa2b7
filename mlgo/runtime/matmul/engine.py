"""`matmul`: takes the caller's operands to the device, runs the chosen GEMM and returns its product."""

import threading
import time
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import numpy as np
import pyopencl as cl
from pyopencl.array import Array, to_device

from mlgo.gemm.problem import Problem
from mlgo.opencl.driver.operator import INPUT_TYPES, OUTPUT_TYPES
from mlgo.runtime.choice import Choice
from mlgo.runtime.matmul.decision import decide
from mlgo.runtime.matmul.profile import Profile
from mlgo.runtime.matmul.signature import dtype_name, signature
from mlgo.runtime.matmul.stream import Stream, shared_context
from mlgo.runtime.matmul.weights import Weights
from mlgo.runtime.quantized import Quantized, quantization, quantize

Predict = Callable[[Problem], Choice]
_STREAMS = 16
_UINT8 = np.dtype(np.uint8)


class Engine:
    def __init__(self, device: cl.Device, as_uint8: bool, pooled: bool, reuse: bool, profiling: bool) -> None:
        self._device, self._as_uint8, self._pooled, self._reuse = device, as_uint8, pooled, reuse
        self.profile = Profile() if profiling else None
        self._streams: dict[cl.CommandQueue | None, Stream] = {}
        self._weights: WeakSet[Weights] = WeakSet()
        self._lock = threading.Lock()

    def prepare(self, b: Any) -> Weights:
        values, quantized = _unwrap(b)
        if isinstance(values, Weights):
            return values
        stream, real_type = self._stream(_queue_of(values)), values.dtype
        dtype_name(real_type, bool(quantized))
        if self._as_uint8 and not quantized:
            values, quantized = _unwrap(quantize(_on_host(values)))
        with stream.lock:
            self._weights.add(weights := Weights(stream, values, quantized, real_type))
        return weights

    def matmul(self, a: Any, b: Any, output: tuple[float, int] | None, name: str, predict: Predict) -> Any:
        (a, a_scaled), (b, b_scaled) = _unwrap(a), _unwrap(b)
        if isinstance(a, Weights):
            raise TypeError("prepared weights can only be the right operand")
        if self._as_uint8 and not a_scaled and output is None:
            return self._matmul_as_uint8(a, b, name, predict)
        if bool(a_scaled) != bool(b_scaled) or (output is not None and not a_scaled):
            raise TypeError("a quantised product, and its `output`, need both operands to be mlgo.Quantized")
        sign = signature(a.shape, b.shape, a.dtype, b.dtype, bool(a_scaled))
        scaling = quantization(a_scaled, b_scaled, output) if a_scaled and b_scaled else None
        out_type = _UINT8 if output else OUTPUT_TYPES[sign.problem.dtype]
        queue = _queue_of(a, b)
        if not (sign.size and sign.problem.k):
            nothing = np.full(sign.out, output[1] if output else 0, out_type)
            return nothing if queue is None else to_device(queue, nothing)

        predicted, key = predict(sign.problem), (sign, bool(output))
        started, stream = time.perf_counter(), self._streams.get(queue) or self._stream(queue)
        with stream.lock:
            decision = stream.decisions.get(key)
            if not (decision and (decision.predicted is predicted or decision.predicted == predicted)):
                decision = stream.remember(key, decide(stream.context, sign, predicted, bool(output)))
            _, choice, gemm = decision
            allocate, pending = stream.allocate, getattr(a, "events", [])  # which may be another queue's
            if isinstance(b, Weights):
                rhs, packing = b.packed(stream, gemm, sign.rhs, self._reuse)
            else:
                pending = pending + getattr(b, "events", [])
                rhs = gemm.pack_rhs(stream.queue, stream.dense(b, sign.rhs, allocate), allocate, pending)
                if packing := rhs.events:
                    pending = []
            lhs, out = stream.dense(a, sign.lhs, allocate), allocate(sign.size * out_type.itemsize)
            events = gemm.run(stream.queue, lhs, rhs, out, allocate, scaling, pending)
            if queue is None:
                cl.enqueue_copy(stream.queue, product := np.empty(sign.out, out_type), out)
        if self.profile:
            self.profile.add(
                name, sign, out_type, choice, gemm, packing, events, time.perf_counter() - started
            )
        if queue is None:
            return product if sign.out else product[()]
        return stream.array(sign.out, out_type, out, events[-1])

    def warm_up(self, problem: Problem, choice: Choice, queue: cl.CommandQueue | None) -> None:
        """Build the kernels that `choice` needs for `problem`, in the context of `queue` or in our own."""
        (m, n, k, b), dtype = problem.shape, INPUT_TYPES[problem.dtype]
        sign = signature((b, m, k), (b, k, n), dtype, dtype, problem.dtype == "qasymm8")
        decide(self._stream(queue).context, sign, choice, False)

    def close(self) -> None:
        if self.profile:
            self.profile.settle()
        for stream in self._streams.values():
            stream.close()
        for weights in list(self._weights):
            weights.release()
        self._streams.clear()

    def _matmul_as_uint8(self, a: Any, b: Any, name: str, predict: Predict) -> Any:
        prepared = isinstance(b, Weights)
        signature(a.shape, b.shape, a.dtype, b.real_type if prepared else b.dtype, False)
        left, right = quantize(_on_host(a)), b.quantized if prepared else quantize(_on_host(b))
        exact = self.matmul(left, b if prepared else right, None, name, predict)
        product, queue = (exact * (left.scale * right.scale)).astype(a.dtype), _queue_of(a, b)
        return product if queue is None else to_device(queue, np.asarray(product))

    def _stream(self, queue: cl.CommandQueue | None) -> Stream:
        """For the caller's queue, or for our own."""
        with self._lock:
            if queue not in self._streams:
                context = (
                    shared_context(queue.device, queue.context) if queue else shared_context(self._device)
                )
                if len(self._streams) >= _STREAMS:
                    del self._streams[next(iter(self._streams))]
                self._streams[queue] = Stream(context, queue or context.new_queue(), self._pooled)
            return self._streams[queue]


def _unwrap(operand: Any) -> tuple[Any, Quantized | None]:
    """An operand's values, and its scale and zero point if it has them."""
    if isinstance(operand, Array):
        return operand, None
    if isinstance(operand, Weights):
        return operand, operand.quantized
    if isinstance(operand, Quantized):
        return operand.values, operand
    return np.asarray(operand), None


def _queue_of(a: Any, b: Any = None) -> cl.CommandQueue | None:
    """The queue of the first pyopencl array; None if neither is one."""
    if not isinstance(a, Array):
        return _queue_of(b) if isinstance(b, Array) else None
    if isinstance(b, Array) and a.context is not b.context and a.context != b.context:
        raise ValueError("matmul's operands belong to different OpenCL contexts")
    if (queue := a.queue or getattr(b, "queue", None)) is None:
        raise ValueError("a pyopencl operand needs a queue: use its .with_queue(queue)")
    return queue


def _on_host(values: Any) -> Any:
    return values.get() if isinstance(values, Array) else values
