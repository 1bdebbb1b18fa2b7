"""An open device: the programs built for it, the unit of its clock, and the arithmetic that it has."""

import math
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray
from pyopencl import characterize

from mlgo.opencl.commands import INPUT_TYPES, SharedKernel
from mlgo.opencl.device import Device, cache_folder, keep_binary, kept_binary
from mlgo.opencl.discovery import describe
from mlgo.opencl.families import warp_group
from mlgo.opencl.families.launch import Launch
from mlgo.opencl.plan import Variant, kernel_file, source

_GATHER_BYTES = 160  # of the View in kernels/gather.cl
_START, _END = cl.profiling_info.START, cl.profiling_info.END
_building = threading.RLock()  # threads gain nothing by building together, and warning filters are global

_SPIN_SOURCE = (
    "kernel void spin(global float *x, int turns) { float y = *x; while (turns--) y = y * y + 0.1f; *x = y; }"
)
_APPLE_TICK_NS = 125 / 3  # a 24 MHz counter
_LONG_RUN_NS = 30e6  # far below any watchdog
_LEAST_RUN_TO_OVERHEAD = 10
_TRIES = 3  # other work can only delay the host, so the shortest counts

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

# B lies at the far end of the local memory that the family takes.
_WGMMA_PROBE = """
kernel void probe(global uint *words) {
    ENABLE_WGMMA();
    local uint memory[LOCAL_BYTES / 4] __attribute__((aligned(1024)));
    local uint *b = memory + LOCAL_BYTES / 4 - 8 * 32;
    int item = get_local_id(0), line = item / 8, row = item / 32 * 16 + item % 32 / 4, t = item % 4;
    if (line < 8) b[line * 32 + (item % 8 / 4 ^ line) * 4 + t] = words[64 * 8 + item];
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    barrier(CLK_LOCAL_MEM_FENCE);
    global uint *a = words + row * 8 + t, *c = words + 72 * 8 + row * 8 + 2 * t;
    uint4 fragment = pinned((uint4)(a[0], a[64], a[4], a[68]));
    Sum sums[4] = {1, 1, 1, 1};
    begin_products(sums);
    wgmma(sums, fragment, describe(ADDRESS(b), 1024), 1);
    finish_products(sums);
    c[0] = sums[0], c[1] = sums[1], c[64] = sums[2], c[65] = sums[3];
}"""
_HOPPER = 9  # NVIDIA's compute capability


class Context:
    def __init__(
        self, context: cl.Context, device: cl.Device, *, clock_ns: Callable[[], int] = time.perf_counter_ns
    ) -> None:
        """`clock_ns` is the host's clock, against which the driver's is checked."""
        self.cl, self.cl_device, self._clock_ns = context, device, clock_ns
        self.queue = self.new_queue(profiling=True)
        self.rehearsed: set[tuple[Variant, Launch]] = set()
        self.audited: dict[Variant, bool] = {}  # whether each was sound
        self.device = replace(describe(device), image_pitch=self._find_image_pitch())
        self.binaries: dict[Variant, bytes] = {}  # from other processes
        self._zeros: dict[tuple[int, int], cl.Buffer] = {}
        self._probed: dict[str, Device] = {}
        self._kernels: dict[Variant, dict[str, SharedKernel]] = {}

    @classmethod
    def on(cls, device: cl.Device) -> "Context":
        return cls(cl.Context([device]), device)

    def new_queue(self, *, profiling: bool) -> cl.CommandQueue:
        """A new queue. Profiling adds nearly 2 us to each launch on a GPU."""
        properties = cl.command_queue_properties.PROFILING_ENABLE if profiling else 0
        return cl.CommandQueue(self.cl, self.cl_device, properties)  # type: ignore[arg-type]

    def device_for(self, dtype: str) -> Device:
        """The device, with the arithmetic that it turns out to have for `dtype`."""
        if dtype not in self._probed:
            self._probed[dtype] = Prober(self.device, self.queue, self.build).device_for(dtype)
        return self._probed[dtype]

    def kernels(self, variant: Variant) -> dict[str, SharedKernel]:
        """A variant's kernels, by name. They are built on first use, from `binaries` if they are there."""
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
        if not cache_folder("pytools"):
            # pyopencl keeps there the code that sets a kernel's arguments. It reads PYOPENCL_NO_CACHE once.
            cl._PYOPENCL_NO_CACHE = True
        with _building, warnings.catch_warnings():
            warnings.simplefilter("ignore", cl.CompilerWarning)  # NVIDIA logs even a clean build
            if isinstance(code, str):
                return _from_source(self.cl, self.cl_device, code)
            return _from_binary(self.cl, self.cl_device, code)

    def zeros(self, size: int, number: int) -> cl.Buffer:
        """One of some small buffers that are kept, and to which nothing but zeros may be written."""
        if (size, number) not in self._zeros:
            self._zeros[size, number] = cl.Buffer(self.cl, cl.mem_flags.COPY_HOST_PTR, hostbuf=bytes(size))
        return self._zeros[size, number]

    @cached_property
    def tick_ns(self) -> float:
        """The unit of this driver's event times."""
        return _find_tick_ns(Spinner(self), self._clock_ns)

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
        # A descriptor refuses a pool's buffer, so it gets another handle to the same memory.
        handle: Any = cl.Buffer.from_int_ptr(buffer.int_ptr) if buffer else None
        descriptor.buffer, descriptor.pitches = handle, (pitch if buffer else 0, 0)
        return cl.Image(self.cl, cl.mem_flags.READ_ONLY, pixel, desc=descriptor)

    def _load(self, variant: Variant) -> cl.Program:
        if binary := self.binaries.pop(variant, None):
            with suppress(cl.Error):  # it was kept by an earlier run, and the driver no longer takes it
                return self.build(binary)
        return self.build(source(variant))

    def _find_image_pitch(self) -> int | None:
        """The least alignment at which the driver makes a view, which pyopencl cannot query."""
        if self.cl_device.image_support and "cl_khr_image2d_from_buffer" in self.cl_device.extensions:
            pixel = cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.HALF_FLOAT)
            for pixels in (16, 32, 64, 128, 256):
                with suppress(cl.Error):
                    self.image(
                        pixel, (1, 2), cl.Buffer(self.cl, cl.mem_flags.READ_WRITE, pixels * 16), pixels * 8
                    )
                    return pixels
        return None


class Spinner:
    """Keeps the device busy, for a time in proportion to `turns`."""

    def __init__(self, context: Context) -> None:
        self._queue = context.queue
        self._kernel = cl.Kernel(context.build(_SPIN_SOURCE), "spin")
        self._word = cl.Buffer(context.cl, cl.mem_flags.COPY_HOST_PTR, hostbuf=np.zeros(1, np.float32))
        self._kernel.set_scalar_arg_dtypes([None, np.int32])

    def __call__(self, turns: float) -> cl.Event:
        return self._kernel(self._queue, (1,), (1,), self._word, np.int32(turns))


class Prober:
    """Finds the arithmetic that a device really has, by building a small kernel and checking its result."""

    def __init__(self, device: Device, queue: cl.CommandQueue, build: Callable[[str], cl.Program]) -> None:
        self._device, self._queue, self._build = device, queue, build
        self._extensions = queue.device.extensions.split()

    def device_for(self, dtype: str) -> Device:
        """The device with what the probes find. Where they find no spelling, it keeps any that it had."""
        likely = (name for name, extension in _MATRIX_UNITS.items() if extension in self._extensions)
        matrix = next((name for name in likely if self.multiplies_matrices(name, dtype)), self._device.matrix)
        on_hopper = matrix == "PTX" and self._queue.device.compute_capability_major_nv == _HOPPER
        return replace(
            self._device,
            dot=(self._find_dot() or self._device.dot) if dtype == "qasymm8" else None,
            matrix=matrix,
            warp_groups=on_hopper and self.has_warp_groups(dtype),
        )

    def multiplies_matrices(self, spelling: str, dtype: str) -> bool:
        """Whether one warp's `mma` gives the product that mma.cl promises, in the places that it promises."""
        macros = (dtype.upper(), True), ("N0", 2), (f"MATRIX_{spelling}", True)
        return self._multiplies(source(Variant(("types", "mma"), macros)) + _MMA_PROBE, dtype, height=16)

    def has_warp_groups(self, dtype: str) -> bool:
        """The same for `wgmma`, from far past the local memory that the device reports."""
        instruction = warp_group.instruction(4 // INPUT_TYPES[dtype].itemsize, width=8)
        macros = {dtype.upper(): True, "N0": 2, "LOCAL_BYTES": warp_group.LOCAL_BYTES, **instruction}
        prelude = source(Variant(("types", "wgmma"), tuple(macros.items())))
        return self._multiplies(prelude + _WGMMA_PROBE, dtype, height=64)

    def _multiplies(self, code: str, dtype: str, height: int) -> bool:
        """Whether a probe gives A B + 1, for `height` rows and 8 columns of 8 words each."""
        rows = np.random.default_rng(0).integers(0, 200, (height + 8, 32 // INPUT_TYPES[dtype].itemsize))
        expected = (rows[:height] @ rows[height:].T + 1).ravel()
        operands = rows.astype(INPUT_TYPES[dtype]).view(np.uint32).ravel()
        words = self._run(code, np.append(operands, np.zeros(height * 8, np.uint32)), items=2 * height)
        return words is not None and np.array_equal(words[operands.size :], expected)

    def _find_dot(self) -> str | None:
        for name, extension in _DOTS.items():
            # One Mali driver hides an extension that it has, so a Mali is asked about each of Arm's.
            likely = extension in self._extensions or (self._device.is_mali and "ARM" in name)
            if likely and self._multiplies_bytes(name):
                return name
        return None

    def _multiplies_bytes(self, spelling: str) -> bool:
        """Whether `dot4` builds in that spelling, and gives the right sum."""
        words = np.array([1, 2, 3, 255, 5, 6, 7, 254], np.uint8).view(np.uint32)
        probe = "kernel void probe(global uint *w) { uint a = w[0], b = w[1]; *w = dot4(a, b, 9u); }"
        result = self._run(f"#define DOT_{spelling} 1\n{kernel_file('dot')}\n{probe}", words, items=1)
        return result is not None and bool(result[0] == 5 + 12 + 21 + 255 * 254 + 9)

    def _run(self, code: str, words: NDArray[np.uint32], items: int) -> NDArray[np.uint32] | None:
        """What one work-group of the kernel `probe` makes of `words`; None if it does not build or run."""
        buffer = cl.Buffer(self._queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=words)
        with suppress(cl.Error):
            cl.Kernel(self._build(code), "probe")(self._queue, (items,), (items,), buffer)
            cl.enqueue_copy(self._queue, result := np.empty_like(words), buffer)
            return result
        return None


def _from_binary(context: cl.Context, device: cl.Device, binary: bytes) -> cl.Program:
    program: cl.Program = cl.Program(context, [device], [binary]).build(devices=[device])
    return program


def _from_source(context: cl.Context, device: cl.Device, source: str) -> cl.Program:
    """Build a program, and keep its binary on disk for a driver that does not."""
    keeping = not characterize.has_src_build_cache(device)
    if keeping and (binary := kept_binary(describe(device), source)):
        with suppress(cl.Error):  # the driver no longer takes it
            return _from_binary(context, device, binary)
    program: cl.Program = cl.Program(context, source).build(devices=[device], cache_dir=False)  # type: ignore[arg-type]
    if keeping:
        keep_binary(describe(device), source, program.binaries[program.devices.index(device)])
    return program


def _find_tick_ns(spin: Spinner, clock_ns: Callable[[], int]) -> float:
    """The nanoseconds in a tick: exactly 1, unless a run that dwarfs the cost of a launch disagrees.

    Event times should be nanoseconds, and Apple's are not.
    """
    overhead_ns, _ = _shortest_run(spin, clock_ns, 0)
    for power in range(14, 31):
        host_ns, ticks = _shortest_run(spin, clock_ns, 2**power)
        if ticks < 1.1 * host_ns < 3 * ticks:
            break
        if host_ns > _LONG_RUN_NS:
            if ticks <= 0 or host_ns < _LEAST_RUN_TO_OVERHEAD * overhead_ns:
                break  # the driver has no clock, or the device is too busy to tell
            tick_ns = (host_ns - overhead_ns) / ticks
            # Every process should find the same, so a known tick is taken exactly.
            return _APPLE_TICK_NS if math.isclose(tick_ns, _APPLE_TICK_NS, rel_tol=0.2) else tick_ns
    return 1.0


def _shortest_run(spin: Spinner, clock_ns: Callable[[], int], turns: int) -> tuple[int, int]:
    """The time of the shortest of a few runs, by the host's clock and by the event's."""
    runs = []
    for _ in range(_TRIES):
        start = clock_ns()
        event = spin(turns)
        event.wait()
        runs.append((clock_ns() - start, event.profile.end - event.profile.start))
    return min(runs)
