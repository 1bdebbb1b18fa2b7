"""Exit with 0 if any OpenCL device builds a kernel and runs it right. A listed device may do neither.

Its argument is a folder to build in. It does not import mlgo, so that a fault there is never taken for a
driver's.
"""

import multiprocessing
import os
import sys
import tempfile
from contextlib import suppress

import numpy as np
import pyopencl as cl

SOURCE = "kernel void square(global float *x) { x[get_global_id(0)] *= x[get_global_id(0)]; }"
PATIENCE_S = 120


def devices() -> list[cl.Device]:
    found = []
    for platform in cl.get_platforms():
        with suppress(cl.Error):
            found += platform.get_devices()
    return found


def run_kernel(number: int) -> None:
    context, values = cl.Context([devices()[number]]), np.arange(64, dtype=np.float32)
    queue, squares = cl.CommandQueue(context), np.empty_like(values)
    buffer = cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=values)
    cl.Program(context, SOURCE).build(cache_dir=False).square(queue, values.shape, None, buffer)
    cl.enqueue_copy(queue, squares, buffer)
    np.testing.assert_array_equal(squares, values**2)


def works(number: int) -> bool:
    """Try a device in a process of its own, since a driver may crash or hang."""
    process = multiprocessing.get_context("spawn").Process(target=run_kernel, args=(number,))
    process.start()
    process.join(PATIENCE_S)
    process.kill()
    return process.exitcode == 0


if __name__ == "__main__":
    # A kept kernel would not show that a driver can build one. /tmp may not allow running what is built.
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as empty:
        os.environ["POCL_CACHE_DIR"] = os.environ["XDG_CACHE_HOME"] = empty
        sys.exit(not any(map(works, range(len(devices())))))
