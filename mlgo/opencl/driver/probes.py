"""Finds the arithmetic that a device really has, by building a small kernel and checking its result."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from mlgo.opencl.driver.dtypes import INPUT_TYPES
from mlgo.opencl.plan.device import Device
from mlgo.opencl.plan.variant import Variant, kernel_file, source

# The spellings in dot.cl and in mma.cl, in order of preference, with the extension that suggests each.
_DOTS = {
    "KHR": "cl_khr_integer_dot_product",
    "ARM_ACCUMULATE": "cl_arm_integer_dot_product_accumulate_int8",
    "ARM": "cl_arm_integer_dot_product_int8",
    "PTX": "cl_nv_device_attribute_query",
}
_MATRIX_UNITS = {"PTX": "cl_nv_device_attribute_query"}

_MMA_PROBE = """
kernel void probe(global uint *words) {
    local uint exchange[EXCHANGE_WORDS + 1];
    int g = get_local_id(0) / 4, t = get_local_id(0) % 4;
    global uint *a = words + g * 8 + t, *b = a + 16 * 8;
    Sum4 sums = mma((uint4)(a[0], a[64], a[4], a[68]), (uint2)(b[0], b[4]), 1, exchange);
    global uint *c = words + 24 * 8 + g * 8 + 2 * t;
    c[0] = sums.x, c[1] = sums.y, c[64] = sums.z, c[65] = sums.w;
}"""


class Prober:
    def __init__(self, device: Device, queue: cl.CommandQueue, build: Callable[[str], cl.Program]) -> None:
        self._device, self._queue, self._build = device, queue, build
        self._extensions = queue.device.extensions.split()

    def device_for(self, dtype: str) -> Device:
        likely = (name for name, extension in _MATRIX_UNITS.items() if extension in self._extensions)
        return replace(
            self._device,
            half_math=dtype == "f16" and self.has_half(),
            dot=self._find_dot() if dtype == "qasymm8" else None,
            matrix=next((name for name in likely if self.multiplies_matrices(name, dtype)), None),
        )

    def has_half(self) -> bool:
        """NVIDIA compiles half arithmetic without listing `cl_khr_fp16`, so ask the compiler."""
        if self._device.kind == "CPU" and "cl_khr_fp16" not in self._extensions:
            return False  # PoCL prints its compiler's complaints, and has no half unless it says so
        halves = np.array([1.5, -2, 3, 0.25], np.float16).view(np.uint32)
        expected = np.array([1.5 * 3 + 1.5, -2 * 0.25 - 2], np.float16).view(np.uint32)[0]
        prelude = """#pragma OPENCL EXTENSION cl_khr_fp16 : enable
            typedef union { uint bits; half2 v; } Pair;
            uint fused(Pair a, Pair b) { a.v += a.v * b.v; return a.bits; }"""
        return self._computes(prelude, "fused((Pair){a}, (Pair){b})", halves, expected)

    def multiplies_matrices(self, spelling: str, dtype: str) -> bool:
        """Whether one warp's `mma` gives the product that mma.cl promises, in the places that it promises."""
        rows = np.random.default_rng(0).integers(0, 200, (16 + 8, 32 // INPUT_TYPES[dtype].itemsize))
        expected = (rows[:16] @ rows[16:].T + 1).ravel()
        operands = rows.astype(INPUT_TYPES[dtype]).view(np.uint32).ravel()
        prelude = source(
            Variant(("types", "mma"), ((dtype.upper(), True), ("N0", 2), (f"MATRIX_{spelling}", True)))
        )
        words = self._run(prelude + _MMA_PROBE, np.append(operands, np.zeros(16 * 8, np.uint32)), items=32)
        return words is not None and np.array_equal(words[operands.size :], expected)

    def _find_dot(self) -> str | None:
        bytes_ = np.array([1, 2, 3, 255, 5, 6, 7, 254], np.uint8).view(np.uint32)
        for name, extension in _DOTS.items():
            # One Mali driver hides an extension that it has, so a Mali is asked about each of Arm's.
            likely = extension in self._extensions or (self._device.is_mali and "ARM" in name)
            prelude = f"#define DOT_{name} 1\n{kernel_file('dot')}"
            if likely and self._computes(prelude, "dot4(a, b, 9u)", bytes_, 5 + 12 + 21 + 255 * 254 + 9):
                return name
        return None

    def _computes(self, prelude: str, expression: str, words: NDArray[np.uint32], expected: int) -> bool:
        """Whether `expression` of the two `words`, a and b, builds and gives `expected`."""
        probe = f"kernel void probe(global uint *w) {{ uint a = w[0], b = w[1]; *w = {expression}; }}"
        result = self._run(f"{prelude}\n{probe}", words, items=1)
        return result is not None and bool(result[0] == expected)

    def _run(self, code: str, words: NDArray[np.uint32], items: int) -> NDArray[np.uint32] | None:
        """What one work-group of the kernel `probe` makes of `words`; None if it does not build or run."""
        buffer = cl.Buffer(self._queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=words)
        with suppress(cl.Error):
            cl.Kernel(self._build(code), "probe")(self._queue, (items,), (items,), buffer)
            cl.enqueue_copy(self._queue, result := np.empty_like(words), buffer)
            return result
        return None
