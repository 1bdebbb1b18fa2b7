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

    gate, held = Gate(context), []
    for _ in range(20):  # the gate grows to suit the host, and a busy host can still miss it
        _, events = gate.burst(call, 5)
        held.append(events[-1].profile.queued < events[0].profile.start)
    assert sum(held[10:]) >= 7
