"""Watches and alters the launches that reach pyopencl."""

import struct
from types import SimpleNamespace

import pyopencl as cl


def event(ticks, wait=lambda: None):
    times = {cl.profiling_info.START: 0, cl.profiling_info.END: ticks}
    return SimpleNamespace(
        wait=wait, profile=SimpleNamespace(start=0, end=ticks), get_profiling_info=times.get
    )


def watch(monkeypatch, on_multiply, on_sweep=lambda: None):
    """Every kernel is run. `on_multiply` is then given each multiply, and returns the microseconds that its
    event reports. Every other kernel of a GEMM reports none.
    """
    arguments = {}  # by kernel, then by place
    set_arg, set_args, enqueue = cl.Kernel.set_arg, cl.Kernel.set_args, cl.enqueue_nd_range_kernel

    def note_one(kernel, place, value):
        arguments.setdefault(kernel, {})[place] = value
        set_arg(kernel, place, value)

    def note_all(kernel, *values):
        arguments[kernel] = dict(enumerate(values))
        set_args(kernel, *values)

    def launch(queue, kernel, *others):
        real, time_us = enqueue(queue, kernel, *others), 0
        if kernel.function_name == "multiply":
            _, weights, out, _, _, _, job, *_ = arguments[kernel].values()
            shape = struct.unpack_from("4i", job)
            time_us = on_multiply(SimpleNamespace(shape=shape, weights=weights, out=out, queue=queue))
        elif kernel.function_name == "sweep":
            on_sweep()
        return event(time_us * 1000, real.wait)

    monkeypatch.setattr(cl.Kernel, "set_arg", note_one)
    monkeypatch.setattr(cl.Kernel, "set_args", note_all)
    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", launch)
