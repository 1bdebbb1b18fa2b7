"""Ways to make the real OpenCL driver misbehave, or pass for another, by wrapping pyopencl.

A bench's worker processes call these from `sitecustomize`.
"""

import re
import time

import pyopencl as cl

BAD_BATCHES = 3


def on_launch(action):
    """Call `action` before each multiply of `BAD_BATCHES`. If it returns true, the kernel is not run."""
    enqueue = cl.enqueue_nd_range_kernel

    def launch(queue, kernel, grid, *rest):
        if kernel.function_name == "multiply" and grid[2] % BAD_BATCHES == 0 and action():
            return cl.enqueue_marker(queue)
        return enqueue(queue, kernel, grid, *rest)

    cl.enqueue_nd_range_kernel = launch


def on_build(action):
    """Call `action` with the M0 of each GEMM that is compiled. If it returns true, the build fails."""
    create = cl.Program.__init__

    def program(self, context, *code):
        if len(code) == 1 and "void multiply" in code[0]:
            m0 = int(re.search(r"#define M0 (\d+)", code[0])[1])
            code = ["#error no"] if action(m0) else code
        create(self, context, *code)

    cl.Program.__init__ = program


def report_times(time_ns):
    """Give each multiply the time `time_ns(gated, warm)`.

    It is gated if it was queued behind a spinning kernel, and warm if it repeats the multiply before it.
    """
    enqueue, call, finish = cl.enqueue_nd_range_kernel, cl.Kernel.__call__, cl.CommandQueue.finish
    profiling_info = cl.Event.get_profiling_info
    queued, times = [], {}

    def launch(queue, kernel, *rest):
        event = enqueue(queue, kernel, *rest)
        if kernel.function_name == "multiply":
            times[event] = time_ns("spin" in queued, queued[-1:] == [kernel.int_ptr])
            queued.append(kernel.int_ptr)
        return event

    def called(kernel, *rest):
        queued.append(kernel.function_name)
        return call(kernel, *rest)

    def info(event, which):
        if event not in times:
            return profiling_info(event, which)
        return times[event] if which == cl.profiling_info.END else 0

    cl.enqueue_nd_range_kernel, cl.Kernel.__call__, cl.Event.get_profiling_info = launch, called, info
    cl.CommandQueue.finish = lambda queue: queued.clear() or finish(queue)


def be_a_gpu(memory_bytes=1 << 32):
    """Pass for a GPU whose driver gives binaries. They are junk, so no later process can load one."""
    version = cl.Device.version
    cl.Device.version = property(lambda device: version.fget(device).replace("PoCL", "Another"))
    cl.Device.type, cl.Device.global_mem_size = cl.device_type.GPU, memory_bytes
    cl.Program.binaries = [b"no program"]


def load_binaries_in(seconds):
    create = cl.Program.__init__

    def program(self, context, *code):
        if len(code) > 1:
            time.sleep(seconds)
        create(self, context, *code)

    cl.Program.__init__ = program
