"""The kernels of ops.cl, as functions of contiguous pyopencl arrays. None of them waits for the device."""

from pathlib import Path

import numpy as np
import pyopencl as cl
from numpy.typing import ArrayLike, DTypeLike
from pyopencl.array import Array
from pyopencl.tools import ImmediateAllocator, MemoryPool

import mlgo

GROUP = 32


class Ops:
    def __init__(self, queue: cl.CommandQueue) -> None:
        self.queue = queue
        self._pool = MemoryPool(ImmediateAllocator(queue))
        source = Path(__file__).with_suffix(".cl").read_text()
        program = cl.Program(queue.context, source).build([f"-DGROUP={GROUP}"])
        self._kernels = {kernel.function_name: kernel for kernel in program.all_kernels()}

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> Array:
        return Array(self.queue, shape, dtype, allocator=self._pool)

    def upload(self, values: ArrayLike, dtype: DTypeLike = np.float32) -> Array:
        host = np.ascontiguousarray(values, dtype)
        buffer = cl.Buffer(self.queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=host)
        return Array(self.queue, host.shape, dtype, data=buffer)

    def look_up(self, table: Array, tokens: ArrayLike) -> Array:
        indices = self.upload(tokens, np.int32)
        rows = self.empty((len(indices), table.shape[1]))
        self._run("look_up", rows, table.data, indices.data)
        return rows

    def add_and_norm(self, x: Array, residual: Array, weight: Array, bias: Array) -> Array:
        """The layer norm of `x + residual`, written over `x`."""
        self._run("add_and_norm", x, residual.data, weight.data, bias.data)
        return x

    def softmax(self, x: Array, scale: float) -> Array:
        """The softmax of each row of `scale * x`, written over `x`."""
        self._run("softmax", x, np.float32(scale))
        return x

    def quantize(self, x: Array, low: float, high: float) -> mlgo.Quantized:
        """`x` as bytes that span `low` to `high`. Values outside that range saturate."""
        scale = (high - low) / 255
        zero_point = round(-low / scale)
        values = self.empty(x.shape, np.uint8)
        self._run("quantize", values, x.data, np.float32(scale), np.float32(zero_point))
        return mlgo.Quantized(values, scale, zero_point)

    def warm_up(self) -> None:
        """Run each kernel once, since some drivers compile at a kernel's first launch."""
        one = self.upload([[1]])
        x = self.add_and_norm(self.look_up(one, [0]), one, one, one)
        self.quantize(self.softmax(x, 1), 0, 1)
        self.queue.finish()

    def _run(self, name: str, out: Array, *arguments: object) -> None:
        width = out.shape[-1]
        rows = out.size // width
        self._kernels[name](self.queue, (GROUP, rows), (GROUP, 1), np.int32(width), out.data, *arguments)
