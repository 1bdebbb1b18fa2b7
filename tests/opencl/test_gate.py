import pyopencl as cl

from mlgo.opencl.timer import Gate
from tests.opencl import products


def test_a_burst_is_all_queued_before_any_of_it_runs():
    context = products.context()
    nothing = cl.Kernel(context.build("kernel void nothing() {}"), "nothing")
    nothing(context.queue, (1,), (1,)).wait()

    def call():
        event = nothing(context.queue, (1,), (1,))
        context.queue.flush()  # so that an open queue would run it at once
        return event

    gate = Gate(context)
    bursts = [gate.burst([call] * 90)[1] for _ in range(30)]
    context.queue.finish()
    held = [calls[-1].profile.queued < calls[0].profile.start for calls in bursts]
    assert sum(held[10:]) >= 12  # it grows to suit the host, and a busy one can still miss it
