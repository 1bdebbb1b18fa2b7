"""An open device, with the programs built for it."""

import threading
import warnings
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np
import pyopencl as cl

from mlgo.opencl.driver import programs
from mlgo.opencl.driver.clock import SPIN_SOURCE, Spinner, find_tick_ns
from mlgo.opencl.driver.discovery import describe
from mlgo.opencl.driver.kernel import SharedKernel
from mlgo.opencl.plan.device import Device
from mlgo.opencl.plan.variant import Variant, kernel_file, source

# The spellings in dot.cl, in order of preference, with the extension that suggests each.
_DOTS = {
    "KHR": "cl_khr_integer_dot_product",
    "ARM_ACCUMULATE": "cl_arm_integer_dot_product_accumulate_int8",
    "ARM": "cl_arm_integer_dot_product_int8",
    "PTX": "cl_nv_device_attribute_query",
}

_building = threading.RLock()  # threads gain nothing by building together, and warning filters are global


class Context:
    def __init__(self, context: cl.Context, device: cl.Device) -> None:
        self.cl, self.cl_device = context, device
        self.queue = self.new_queue()
        self.gather_lock = threading.Lock()
        self.device = replace(describe(device), image_pitch=self._find_image_pitch())
        self._probed: dict[str, Device] = {"f32": self.device}
        self._kernels: dict[Variant, dict[str, SharedKernel]] = {}

    @classmethod
    def on(cls, device: cl.Device) -> "Context":
        return cls(cl.Context([device]), device)

    def new_queue(self) -> cl.CommandQueue:
        return cl.CommandQueue(self.cl, self.cl_device, cl.command_queue_properties.PROFILING_ENABLE)

    def device_for(self, dtype: str) -> Device:
        """The device, with the arithmetic that it turns out to have for `dtype`."""
        if dtype not in self._probed:
            found = {"half_math": self._has_half()} if dtype == "f16" else {"dot": self._find_dot()}
            self._probed[dtype] = replace(self.device, **found)
        return self._probed[dtype]

    def kernels(self, variant: Variant, binary: bytes = b"") -> dict[str, SharedKernel]:
        """By name. They are built on first use, from `binary` if there is one."""
        if variant not in self._kernels:
            with _building:
                if variant not in self._kernels:
                    built = self.build(binary or source(variant)).all_kernels()
                    self._kernels[variant] = {k.function_name: SharedKernel(k, self.cl_device) for k in built}
        return self._kernels[variant]

    @cached_property
    def gather(self) -> cl.Kernel:
        return cl.Kernel(self.build(kernel_file("gather")), "gather")

    def build(self, code: str | bytes) -> cl.Program:
        with _building, warnings.catch_warnings():
            warnings.simplefilter("ignore", cl.CompilerWarning)  # NVIDIA logs even a clean build
            if isinstance(code, str):
                return programs.from_source(self.cl, self.cl_device, code)
            return programs.from_binary(self.cl, self.cl_device, code)

    def spinner(self) -> Spinner:
        return Spinner(self.queue, self.build(SPIN_SOURCE))

    @cached_property
    def tick_ns(self) -> float:
        """The unit of this driver's event times."""
        return find_tick_ns(self.spinner())

    def duration_us(self, events: list[cl.Event]) -> float:
        """The device time of some commands of one profiling queue, once they have run."""
        events[-1].wait()
        return sum(event.profile.end - event.profile.start for event in events) * self.tick_ns / 1000

    def image(
        self, pixel: cl.ImageFormat, size: tuple[int, int], buffer: cl.Buffer | None, pitch: int
    ) -> cl.Image:
        """A view of `buffer`, whose rows are `pitch` bytes apart, or else an image with memory of its own."""
        descriptor = cl.ImageDescriptor()  # `create_image` refuses a 2D view
        descriptor.image_type, descriptor.shape = cl.mem_object_type.IMAGE2D, (*size, 1)
        descriptor.array_size = descriptor.num_mip_levels = descriptor.num_samples = 0
        descriptor.buffer, descriptor.pitches = buffer, (pitch if buffer else 0, 0)
        return cl.Image(self.cl, cl.mem_flags.READ_ONLY, pixel, desc=descriptor)

    def _find_image_pitch(self) -> int | None:
        """pyopencl cannot query the alignment, so find the least at which the driver makes a view."""
        if self.cl_device.image_support and "cl_khr_image2d_from_buffer" in self.cl_device.extensions:
            pixel = cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.HALF_FLOAT)
            for pixels in (16, 32, 64, 128, 256):
                with suppress(cl.Error):
                    self.image(
                        pixel, (1, 2), cl.Buffer(self.cl, cl.mem_flags.READ_WRITE, pixels * 16), pixels * 8
                    )
                    return pixels
        return None

    def _has_half(self) -> bool:
        """NVIDIA compiles half arithmetic without listing `cl_khr_fp16`, so ask the compiler."""
        if self.device.kind == "CPU" and "cl_khr_fp16" not in self.cl_device.extensions:
            return False  # PoCL prints its compiler's complaints, and has no half unless it says so
        halves = np.array([1.5, -2, 3, 0.25], np.float16).view(np.uint32)
        expected = np.array([1.5 * 3 + 1.5, -2 * 0.25 - 2], np.float16).view(np.uint32)[0]
        prelude = """#pragma OPENCL EXTENSION cl_khr_fp16 : enable
            typedef union { uint bits; half2 v; } Pair;
            uint fused(Pair a, Pair b) { a.v += a.v * b.v; return a.bits; }"""
        return self._computes(prelude, "fused((Pair){a}, (Pair){b})", halves, expected)

    def _find_dot(self) -> str | None:
        bytes_ = np.array([1, 2, 3, 255, 5, 6, 7, 254], np.uint8).view(np.uint32)
        for name, extension in _DOTS.items():
            # One Mali driver hides an extension that it has, so a Mali is asked about each of Arm's.
            likely = extension in self.cl_device.extensions.split() or (self.device.is_mali and "ARM" in name)
            prelude = f"#define DOT_{name} 1\n{kernel_file('dot')}"
            if likely and self._computes(prelude, "dot4(a, b, 9u)", bytes_, 5 + 12 + 21 + 255 * 254 + 9):
                return name
        return None

    def _computes(self, prelude: str, expression: str, words: np.ndarray, expected: int) -> bool:
        """Whether `expression` of the two `words`, a and b, builds and gives `expected`."""
        code = (
            f"{prelude}\nkernel void probe(global uint *w) {{ uint a = w[0], b = w[1]; *w = {expression}; }}"
        )
        buffer = cl.Buffer(self.cl, cl.mem_flags.COPY_HOST_PTR, hostbuf=words)
        result = np.zeros_like(words)
        try:
            cl.Kernel(self.build(code), "probe")(self.queue, (1,), None, buffer)
            cl.enqueue_copy(self.queue, result, buffer)
        except cl.Error:
            return False
        return bool(result[0] == expected)
