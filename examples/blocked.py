"""A C kernel with block-size variants, as a bench file. It needs only a C compiler.

mlgo tune examples/shapes.csv --bench examples/blocked.py -o pick.h

blocked_main.c then calls the kernel through that header.
"""

import ctypes
import functools
import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

SOURCE = Path(__file__).with_name("blocked.c")

keys = ["m", "n", "k", "transposed"]
candidates = [{"rows": 4, "columns": 1}]  # the default, which runs on every shape
candidates += [{"rows": rows, "columns": columns} for rows in (1, 2, 4) for columns in (4, 16, 32)]

with tempfile.TemporaryDirectory() as folder:
    library = Path(folder, "blocked.so")
    flags = "-O3", "-march=native", "-shared", "-fPIC"
    subprocess.run([os.getenv("CC", "cc"), *flags, SOURCE, "-o", library], check=True)
    gemm = ctypes.CDLL(library).gemm
gemm.argtypes = [ctypes.c_int] * 6 + [ctypes.c_void_p] * 3


def valid(problem, candidate):
    if problem.transposed and candidate["columns"] > 4:  # no such variant is built
        return False
    return problem.dtype == "f32" and problem.n % candidate["columns"] == 0


@functools.lru_cache(maxsize=1)  # a problem's candidates come together
def operands(problem):
    """Small whole numbers, whose product is exact in any order of summing."""
    rng = np.random.default_rng(0)
    sizes = (problem.m, problem.k), (problem.k, problem.n)
    a, b = (rng.integers(-2, 3, size).astype(np.float32) for size in sizes)
    expected = np.einsum("mk,kn->mn", a, b)  # not BLAS, whose idle threads would disturb the timing
    return a, b.T.copy() if problem.transposed else b, expected


def measure(problem, candidate):
    a, b, expected = operands(problem)
    c = np.full_like(expected, np.nan)
    arguments = candidate["rows"], candidate["columns"], problem.transposed, problem.m, problem.n, problem.k
    addresses = a.ctypes.data, b.ctypes.data, c.ctypes.data
    started = time.perf_counter()
    gemm(*arguments, *addresses)
    seconds = time.perf_counter() - started
    if not np.array_equal(c, expected):
        raise ArithmeticError("the product is wrong")
    return seconds * 1e6
