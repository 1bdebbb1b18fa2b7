"""`matmul` and `bind`: take the caller's operands to the device, and run the chosen GEMM on them."""

import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn
from weakref import WeakSet

import numpy as np
import pyopencl as cl
from pyopencl.array import Array, to_device

from mlgo.errors import MlgoError, warn
from mlgo.gemm.config import Config, Strategy
from mlgo.gemm.problem import Problem
from mlgo.opencl.audit import is_sound
from mlgo.opencl.commands import INPUT_TYPES, Command, Enqueued, enqueue
from mlgo.opencl.context import Context
from mlgo.opencl.families import parse_launch
from mlgo.opencl.gemm import Allocator, Destination, Gemm, rehearse
from mlgo.opencl.layout import INTEGER_BIAS, NO_BIAS, REAL_BIAS, Epilogue, KernelJob, View
from mlgo.opencl.plan import Unrunnable, make_plan, without_warp_groups
from mlgo.opencl.space import default
from mlgo.runtime import forks, ordering
from mlgo.runtime.operands import (
    Call,
    Signature,
    check,
    dtype_name,
    queue_of,
    signature,
    unwrap,
    view_of,
)
from mlgo.runtime.predictor import Options
from mlgo.runtime.profile import Profile
from mlgo.runtime.quantized import Quantized, quantize
from mlgo.runtime.sources import Choice
from mlgo.runtime.stream import ArrayShape, Decision, Stream, Weights, shared_context

_NO_EPILOGUE = Epilogue()
_DEEP = Choice(Config(Strategy.NATIVE, 4, 1, 4), "default", "its sums need 64 bits", launch="deep 32 1 1 0")

Predict = Callable[[Problem], Choice]
_STREAMS = 16


def decide(context: Context, signature: Signature, predicted: Choice) -> Decision:
    """Settle what runs. A prediction may have been made with no device open, or for another device."""
    problem, choice = signature.problem, predicted
    device = context.device_for(problem.dtype)
    plan_for = partial(make_plan, device, problem, shared_rhs=signature.shared_rhs)
    try:
        plan = plan_for(choice.config, parse_launch(choice.launch) if choice.launch else None)
    except Unrunnable as obstacle:
        reason = f"{choice.config} cannot run {problem} on {device.name}, since {obstacle}"
        choice = Choice(default(problem.dtype, device), "default", reason)
        try:
            plan = plan_for(choice.config)
        except Unrunnable as size:
            raise MlgoError(f"{problem} is too large for {device.name}: {size}") from None
        warn(f"{reason}: the default config runs instead")
    plan = plan if is_sound(context, plan) else without_warp_groups(plan)
    return Decision(predicted, choice, Gemm(context, plan))


class Encoded(NamedTuple):
    commands: list[Command]
    out: cl.Buffer
    packing: Enqueued  # of prepared weights, which has already run
    keep: object  # memory that the commands reach without naming it

    def launches(self, events: Sequence[cl.Event]) -> Enqueued:
        """All that ran for the call, given the events of its commands."""
        return [*self.packing, *zip(self.commands, events, strict=True)]


def encode(stream: Stream, gemm: Gemm, call: Call, allocate: Allocator, reuse: bool) -> Encoded:
    """The commands of a call. Host arrays are uploaded now, and with `reuse`, weights are packed now."""
    sign, a, b, bias, activation, out, out_type, out_view, quantization, scales, _, _, _ = call
    commands: list[Command] = []
    epilogue = Epilogue(NO_BIAS, 0, 1, activation) if activation else _NO_EPILOGUE
    if bias is not None:
        kind = REAL_BIAS if bias.dtype.kind == "f" else INTEGER_BIAS
        if isinstance(bias, Array):
            bias, view = _place(stream, bias, bias.shape, False, True, allocate, commands)
        else:
            bias, view = stream.constant(bias), None
        epilogue = Epilogue(kind, view.offset if view else 0, view.col if view else 1, activation)

    lhs, lhs_view = _place(stream, a, sign.lhs, sign.has_rows, True, allocate, commands)
    if isinstance(b, Weights):
        job = KernelJob(lhs_view, None, out_view, epilogue, quantization)
        packed, packing = b.packed(stream, gemm, sign.rhs, reuse)
        scales_buffer = None if scales is None else b.scales(stream, scales)
    else:
        rhs, rhs_view = _place(stream, b, sign.rhs, True, sign.has_columns, allocate, commands)
        job = KernelJob(lhs_view, rhs_view, out_view, epilogue, quantization)
        packed, packing = gemm.pack_rhs(rhs, job, allocate), []
        scales_buffer = None if scales is None else stream.constant(scales)

    product = out.base_data if out_view else allocate(sign.size * out_type.itemsize)
    commands += packed.commands
    target = Destination(product, stream.workspace, bias, scales_buffer)
    commands += gemm.multiply(lhs, packed, target, job, allocate)
    return Encoded(commands, product, packing, packed)


def _place(
    stream: Stream,
    array: Any,
    shape: ArrayShape,
    rows: bool,
    columns: bool,
    allocate: Allocator,
    commands: list[Command],
) -> tuple[Any, View | None]:
    """An operand in its own buffer if the kernels can read it there, or else copied by `commands`."""
    if not isinstance(array, Array):
        return stream.upload(array, shape, allocate), None
    if view := view_of(array, shape[: len(shape) - rows - columns], rows, columns):
        return array.base_data, view
    buffer, gather = stream.gather(array, shape, allocate)
    commands.append(gather)
    return buffer, None


class Bound:
    """What `Predictor.bind` returns. Each call enqueues the product of what the operands then hold.

    It makes no event, unless its arrays are used on other queues too.
    """

    def __init__(
        self,
        steps: Sequence[Callable[[], int]],
        order: ordering.Repeated,
        lock: threading.Lock,
        out: Array,
        keep: object,
    ) -> None:
        """Each step returns the driver's status. `keep` is all that they need alive."""
        self.out = out
        self._order: ordering.Repeated | None = order  # None once it is closed, or forked
        self._steps, self._lock, self._keep = tuple(steps), lock, keep
        forks.on_fork(self._forked)

    def __call__(self) -> Array:
        if (order := self._order) is None:
            _refuse()
        order.before()
        with self._lock:
            for step in self._steps:
                if status := step():
                    raise MlgoError(f"the driver refused a bound product, with OpenCL error {status}")
        order.after()
        return self.out

    def release(self) -> None:
        with self._lock:
            self._steps, self._order, self._keep = (_refuse,), None, None

    def _forked(self) -> None:
        forks.abandon((self._steps, self._order, self._keep, self.out))
        self._steps, self._order, self._lock = (_refuse,), None, threading.Lock()


def _refuse() -> NoReturn:
    forks.refuse_inherited_driver()
    raise MlgoError("this product went with the Predictor that bound it, which is closed")


class Engine:
    def __init__(self, device: cl.Device, as_uint8: bool, pooled: bool, reuse: bool, profiling: bool) -> None:
        self._device, self._as_uint8, self._pooled, self._reuse = device, as_uint8, pooled, reuse
        self.profile = Profile() if profiling else None
        self._streams: dict[cl.CommandQueue | None, Stream] = {}
        self._lent: WeakSet[Weights | Bound] = WeakSet()  # which end with the engine
        self._lock = threading.Lock()

    def prepare(self, b: Any) -> Weights:
        values, quantized = unwrap(b)
        if isinstance(values, Weights):
            return values
        stream, real_type = self._stream(queue_of(values)), values.dtype
        dtype_name(real_type, bool(quantized))
        if self._as_uint8 and not quantized:
            values, quantized = unwrap(quantize(_on_host(values)))
        self._lent.add(weights := Weights(stream, values, quantized, real_type))
        return weights

    def matmul(self, a: Any, b: Any, options: Options, predict: Predict) -> Any:
        if self._as_uint8 and not isinstance(a, Quantized) and options.output is None:
            return self._matmul_as_uint8(a, b, options, predict)
        call = check(a, b, options)
        sign, queue, out = call.signature, call.queue, call.out
        if not sign.size:
            return _empty(call) if out is None else out

        call, stream, decision = self._decide(call, predict)
        started = time.perf_counter()
        pending, homes = ordering.before(stream.queue, (call.a, call.b, call.bias), out)
        with stream.lock:
            encoded = encode(stream, decision.gemm, call, stream.allocate, self._reuse)
            events = enqueue(stream.queue, encoded.commands, pending)
            if queue is None:
                cl.enqueue_copy(stream.queue, product := np.empty(sign.out, call.out_type), encoded.out)
        if out is not None or homes:
            ordering.after(stream.queue, events[-1], out, homes)
        if self.profile:
            self.profile.add(call, stream.context, decision.choice, encoded.launches(events), started)
        if out is None and queue is None:
            return product if sign.out else product[()]
        if out is None:
            return stream.array(sign.out, call.out_type, encoded.out, events[-1])
        if queue is None:
            out[...] = product
        return out

    def bind(self, a: Any, b: Any, options: Options, predict: Predict) -> Bound:
        if self._as_uint8 and not isinstance(a, Quantized):
            raise MlgoError(
                "convert_to_uint8 quantises on the host in each call, so there is nothing to bind"
            )
        call = check(a, b, options)
        if not isinstance(call.a, Array):
            raise TypeError("bind needs the left operand as a pyopencl array, which each call reads afresh")
        out = _empty(call) if call.out is None else call.out
        stream, keep = self._stream(call.queue), None
        steps: list[Callable[[], int]] = []
        if call.signature.size:
            # A right operand on the host cannot change, so it is packed once.
            b = self._weights_beside(b, stream) if isinstance(call.b, np.ndarray) else b
            steps, keep = self._steps(check(a, b, options._replace(out=out)), predict)
        order = ordering.Repeated(stream.queue, (call.a, call.b, call.bias), out)
        self._lent.add(bound := Bound(steps, order, stream.lock, out, keep))
        return bound

    def warm_up(self, problem: Problem, choice: Choice, queue: cl.CommandQueue | None) -> None:
        """Build the kernels that `choice` needs for `problem`, in the context of `queue` or in our own."""
        (m, n, k, b), dtype = problem.shape, INPUT_TYPES[problem.dtype]
        sign = signature((b, m, k), (b, k, n), dtype, dtype, problem.dtype == "qasymm8")
        stream = self._stream(queue)
        with stream.lock:
            rehearse(stream.context, stream.queue, decide(stream.context, sign, choice).gemm)

    def close(self) -> None:
        for lent in list(self._lent):
            lent.release()
        if self.profile:
            self.profile.settle()
        for stream in self._streams.values():
            stream.close()
        self._streams.clear()

    def _decide(self, call: Call, predict: Predict) -> tuple[Call, Stream, Decision]:
        problem, stream = call.signature.problem, self._streams.get(call.queue) or self._stream(call.queue)
        if call.deep:
            predicted = _DEEP
        elif problem.k:
            predicted = predict(problem)
        else:
            call = _with_one_zero_term(call)
            predicted = Choice(default(problem.dtype, stream.context.device), "default", "K is zero")
        decision = stream.decisions.get(call.signature)
        if not (decision and (decision.predicted is predicted or decision.predicted == predicted)):
            with stream.lock:
                decision = stream.remember(call.signature, decide(stream.context, call.signature, predicted))
        return call, stream, decision

    def _steps(self, call: Call, predict: Predict) -> tuple[list[Callable[[], int]], Encoded]:
        call, stream, decision = self._decide(call, predict)
        with stream.lock:
            rehearse(stream.context, stream.queue, decision.gemm)
            encoded = encode(stream, decision.gemm, call, stream.fresh, reuse=True)
        if self.profile:
            encoded = encoded._replace(packing=[])  # which is no part of any call
            return [partial(_run_profiled, self.profile, call, stream, decision, encoded)], encoded
        return [command.bind(stream.queue) for command in encoded.commands], encoded

    def _weights_beside(self, b: Any, stream: Stream) -> Weights:
        values, quantized = unwrap(b)
        return Weights(stream, values, quantized, values.dtype)

    def _matmul_as_uint8(self, a: Any, b: Any, options: Options, predict: Predict) -> Any:
        prepared = isinstance(b, Weights)
        call = check(a, np.broadcast_to(np.zeros((), b.real_type), b.shape) if prepared else b, options)
        left, right = quantize(_on_host(call.a)), b if prepared else quantize(_on_host(call.b))
        bias = None if call.bias is None else _on_host(call.bias).astype(np.float32)
        as_reals = options._replace(bias=bias, out=None, output=np.float32)
        product = self.matmul(left, right, as_reals, predict).astype(call.out_type)
        if call.out is not None:
            if call.queue:
                for event in ordering.before(call.queue, [], call.out)[0]:
                    event.wait()
            call.out[...] = product
            return call.out
        return product if call.queue is None else to_device(call.queue, np.asarray(product))

    def _stream(self, queue: cl.CommandQueue | None) -> Stream:
        """The stream of the caller's queue, or of our own."""
        with self._lock:
            if queue not in self._streams:
                context = (
                    shared_context(queue.device, queue.context) if queue else shared_context(self._device)
                )
                if len(self._streams) >= _STREAMS:
                    del self._streams[next(iter(self._streams))]
                profiling = self.profile is not None
                self._streams[queue] = Stream(context, queue, pooled=self._pooled, profiling=profiling)
            return self._streams[queue]


def _run_profiled(profile: Profile, call: Call, stream: Stream, decision: Decision, encoded: Encoded) -> int:
    started = time.perf_counter()
    events = enqueue(stream.queue, encoded.commands)
    profile.add(call, stream.context, decision.choice, encoded.launches(events), started)
    return cl.status_code.SUCCESS


def _with_one_zero_term(call: Call) -> Call:
    """The same product for K = 0, in a form that the kernels take: it may still have a bias."""
    sign, (a_zero, b_zero, a_flip, b_flip) = call.signature, call.quantization[:4]
    a_shape = (*call.a.shape[:-1], 1)
    b_shape = (*call.b.shape[:-2], 1, call.b.shape[-1]) if sign.has_columns else (1,)
    a = np.full(a_shape, a_zero - (a_flip & 128), call.a.dtype)
    b = np.full(b_shape, b_zero - (b_flip & 128), call.b.dtype)
    quantized = sign.problem.dtype == "qasymm8"
    return call._replace(signature=signature(a_shape, b_shape, a.dtype, b.dtype, quantized), a=a, b=b)


def _empty(call: Call) -> Any:
    shape = call.signature.out
    return np.empty(shape, call.out_type) if call.queue is None else Array(call.queue, shape, call.out_type)


def _on_host(values: Any) -> Any:
    return values.get() if isinstance(values, Array) else values
