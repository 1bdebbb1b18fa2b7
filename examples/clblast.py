"""CLBlast's SGEMM parameters, as a bench file. It needs that library, such as Debian's libclblast1.

    mlgo tune resnet50 --bench examples/clblast.py --budget 10m

CLBlast's own tuner finds one set of parameters for a device. With a tree, an application calls
`override(pick(m, n, k))` before each product, and CLBlast keeps the program of every set that it has seen.
PYOPENCL_CTX chooses the device.
"""

import ctypes
import functools
import time
from ctypes import c_char_p, c_float, c_size_t, c_void_p

import numpy as np
import pyopencl as cl
from pyopencl.array import to_device

SINGLE, ROW_MAJOR, NOT_TRANSPOSED = 32, 101, 111  # from clblast_c.h
ALWAYS, NEVER = 0, 1 << 20  # the least size that gets the indirect kernel; its cube must fit 64 bits

library = ctypes.CDLL("libclblast.so.1")
context = cl.create_some_context(interactive=False)
queue = cl.CommandQueue(context)
device = f"{queue.device.name}, driver {queue.device.driver_version}"


def direct(tile, threads, width):
    """One kernel, which reads the operands where they lie."""
    sizes = dict.fromkeys(("MDIMCD", "NDIMCD", "MDIMAD", "NDIMBD"), threads)
    return {
        "XgemmDirect": {"WGD": tile, "KWID": 2, "VWMD": width, "VWND": width, "PADA": 1, "PADB": 1, **sizes}
    }


def indirect(rows, columns, threads, width, local):
    """A quicker kernel, after others that pad and transpose the operands."""
    sizes = dict.fromkeys(("MDIMC", "NDIMC", "MDIMA", "NDIMB"), threads)
    tile = {"MWG": rows, "NWG": columns, "KWG": 32, "KWI": 2, "VWM": width, "VWN": width}
    return {"Xgemm": {**tile, **sizes, "SA": local, "SB": local, "STRM": 0, "STRN": 0, "GEMMK": 0, "KREG": 1}}


# A tile's side must be a multiple of the threads along it times the width of a vector.
candidates = [
    direct(*sizes) for sizes in ((32, 8, 4), (32, 8, 1), (32, 16, 2), (16, 8, 2), (8, 8, 1), (64, 16, 4))
]
candidates += [
    indirect(*sizes, local)
    for sizes in ((32, 32, 8, 4), (64, 32, 8, 4), (64, 64, 8, 8), (64, 64, 16, 4), (128, 64, 16, 4))
    for local in (0, 1)
]
# Both kernels are in one program, so the other's parameters would otherwise cause new builds.
UNUSED = direct(8, 8, 1) | indirect(32, 32, 8, 1, 0)


def valid(problem, candidate):
    return problem.dtype == "f32"


def check(status, call):
    if status:
        raise RuntimeError(f"{call} gave status {status}; clblast_c.h says what that means")


def override(candidate):
    """Make the later products on this device use the candidate."""
    routine = {"GemmRoutine": {"XGEMM_MIN_INDIRECT_SIZE": ALWAYS if "Xgemm" in candidate else NEVER}}
    for kernel, parameters in (UNUSED | candidate | routine).items():
        count = len(parameters)
        names = (c_char_p * count)(*(name.encode() for name in parameters))
        values = (c_size_t * count)(*parameters.values())
        target = c_void_p(queue.device.int_ptr), kernel.encode(), SINGLE
        check(library.CLBlastOverrideParameters(*target, c_size_t(count), names, values), "The override")


def sgemm(a, b, c):
    """c[i] = a[i] @ b[i], for arrays on the device."""
    batch, m, k = a.shape
    sizes = ROW_MAJOR, NOT_TRANSPOSED, NOT_TRANSPOSED, c_size_t(m), c_size_t(b.shape[2]), c_size_t(k)
    for index in range(batch):
        left, right, product = (
            (c_void_p(x.data.int_ptr), c_size_t(index * x.size // batch), c_size_t(x.shape[2]))
            for x in (a, b, c)
        )
        operands = c_float(1), *left, *right, c_float(0), *product
        check(library.CLBlastSgemm(*sizes, *operands, ctypes.byref(c_void_p(queue.int_ptr)), None), "SGEMM")


@functools.lru_cache(maxsize=1)  # a problem's candidates come together
def operands(problem):
    """Small whole numbers, whose product is exact in any order of summing."""
    m, n, k, batch = problem.shape
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-2, 3, (batch, *size), np.int8).astype(np.float32) for size in ((m, k), (k, n)))
    return to_device(queue, a), to_device(queue, b), np.einsum("imk,ikn->imn", a, b)


def measure(problem, candidate):
    """By the host's clock, since CLBlast gives an event for only the last of its kernels."""
    a, b, expected = operands(problem)
    c = to_device(queue, np.full_like(expected, 0.5))
    override(candidate)
    sgemm(a, b, c)  # which builds the program, the first time
    if not np.array_equal(c.get(), expected):
        raise ArithmeticError("the product is wrong")
    started = time.perf_counter()
    sgemm(a, b, c)
    queue.finish()
    return (time.perf_counter() - started) * 1e6
