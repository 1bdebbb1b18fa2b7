import time

import pyopencl as cl

from mlgo.opencl.timing.gate import Gate
from tests.opencl import products


def test_a_burst_is_all_queued_before_any_of_it_runs():
    context = products.context()
    nothing = cl.Kernel(context.build("kernel void nothing() {}"), "nothing")
    nothing(context.queue, (1,), (1,)).wait()

    def call():
        event = nothing(context.queue, (1,), (1,))
        context.queue.flush()
        time.sleep(20e-6)  # in which an open queue would run it
        return event

    gate = Gate(context)
    bursts = [gate.burst(call, 5) for _ in range(40)]  # it grows to suit the host, and a busy one can miss it
    assert any(spin.profile.start < calls[-1].profile.queued < spin.profile.end for spin, calls in bursts)
    assert all(spin.profile.end <= calls[0].profile.start for spin, calls in bursts)
