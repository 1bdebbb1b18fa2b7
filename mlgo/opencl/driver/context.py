"""An open device, with the programs built for it."""

import threading
import warnings
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import pyopencl as cl

from mlgo.opencl.driver import programs
from mlgo.opencl.driver.clock import SPIN_SOURCE, Spinner, find_tick_ns
from mlgo.opencl.driver.commands import SharedKernel
from mlgo.opencl.driver.discovery import describe
from mlgo.opencl.driver.probes import Prober
from mlgo.opencl.plan.device import Device
from mlgo.opencl.plan.launch import Launch
from mlgo.opencl.plan.variant import Variant, kernel_file, source

_GATHER_BYTES = 160  # of the View in kernels/gather.cl
_START, _END = cl.profiling_info.START, cl.profiling_info.END
_building = threading.RLock()  # threads gain nothing by building together, and warning filters are global


class Context:
    def __init__(self, context: cl.Context, device: cl.Device) -> None:
        self.cl, self.cl_device = context, device
        self.queue = self.new_queue(profiling=True)
        self.rehearsed: set[tuple[Variant, Launch]] = set()
        self.device = replace(describe(device), image_pitch=self._find_image_pitch())
        self.binaries: dict[Variant, bytes] = {}  # from other processes
        self._zeros: dict[tuple[int, int], cl.Buffer] = {}
        self._probed: dict[str, Device] = {}
        self._kernels: dict[Variant, dict[str, SharedKernel]] = {}

    @classmethod
    def on(cls, device: cl.Device) -> "Context":
        return cls(cl.Context([device]), device)

    def new_queue(self, *, profiling: bool) -> cl.CommandQueue:
        """Profiling adds nearly 2 us to each launch on a GPU."""
        properties = cl.command_queue_properties.PROFILING_ENABLE if profiling else 0
        return cl.CommandQueue(self.cl, self.cl_device, properties)  # type: ignore[arg-type]

    def device_for(self, dtype: str) -> Device:
        """The device, with the arithmetic that it turns out to have for `dtype`."""
        if dtype not in self._probed:
            self._probed[dtype] = Prober(self.device, self.queue, self.build).device_for(dtype)
        return self._probed[dtype]

    def kernels(self, variant: Variant) -> dict[str, SharedKernel]:
        """By name. They are built on first use, from `binaries` if they are there."""
        if variant not in self._kernels:
            with _building:
                if variant not in self._kernels:
                    program = self._load(variant)
                    names = program.kernel_names.split(";")
                    self._kernels[variant] = {
                        name: SharedKernel(program, name, self.cl_device) for name in names
                    }
        return self._kernels[variant]

    @cached_property
    def gather(self) -> SharedKernel:
        return SharedKernel(self.build(kernel_file("gather")), "gather", self.cl_device, _GATHER_BYTES)

    def build(self, code: str | bytes) -> cl.Program:
        with _building, warnings.catch_warnings():
            warnings.simplefilter("ignore", cl.CompilerWarning)  # NVIDIA logs even a clean build
            if isinstance(code, str):
                return programs.from_source(self.cl, self.cl_device, code)
            return programs.from_binary(self.cl, self.cl_device, code)

    def zeros(self, size: int, number: int) -> cl.Buffer:
        """One of some small buffers that are kept, and to which nothing but zeros may be written."""
        if (size, number) not in self._zeros:
            self._zeros[size, number] = cl.Buffer(self.cl, cl.mem_flags.COPY_HOST_PTR, hostbuf=bytes(size))
        return self._zeros[size, number]

    def spinner(self) -> Spinner:
        return Spinner(self.queue, self.build(SPIN_SOURCE))

    @cached_property
    def tick_ns(self) -> float:
        """The unit of this driver's event times."""
        return find_tick_ns(self.spinner())

    def duration_us(self, events: list[cl.Event]) -> float:
        """The device time of some commands of a profiling queue, which must have run."""
        ticks = 0
        for event in events:
            ticks += event.get_profiling_info(_END) - event.get_profiling_info(_START)  # type: ignore[operator]
        return ticks * self.tick_ns / 1000

    def image(
        self, pixel: cl.ImageFormat, size: tuple[int, int], buffer: cl.Buffer | None, pitch: int
    ) -> cl.Image:
        """A view of `buffer`, whose rows are `pitch` bytes apart, or else an image with memory of its own."""
        descriptor = cl.ImageDescriptor()  # `create_image` refuses a 2D view
        descriptor.image_type, descriptor.shape = cl.mem_object_type.IMAGE2D, (*size, 1)
        descriptor.array_size = descriptor.num_mip_levels = descriptor.num_samples = 0
        descriptor.buffer, descriptor.pitches = buffer, (pitch if buffer else 0, 0)
        return cl.Image(self.cl, cl.mem_flags.READ_ONLY, pixel, desc=descriptor)

    def _load(self, variant: Variant) -> cl.Program:
        if binary := self.binaries.pop(variant, None):
            with suppress(cl.Error):  # it was kept by an earlier run, and the driver no longer takes it
                return self.build(binary)
        return self.build(source(variant))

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
