"""A C kernel with block-size variants, as a bench file. It needs only a C compiler.

mlgo tune examples/shapes.csv --bench examples/blocked.py -o pick.h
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

candidates = [{"rows": 4, "columns": 1}]  # the default, which runs on every shape
candidates += [{"rows": rows, "columns": columns} for rows in (1, 2, 4) for columns in (4, 16, 32)]


def valid(problem, candidate):
    return problem.dtype == "f32" and problem.n % candidate["columns"] == 0


@functools.cache
def kernel(rows, columns):
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, f"gemm_{rows}x{columns}.so")
        flags = "-O3", "-march=native", "-shared", "-fPIC", f"-DROWS={rows}", f"-DCOLUMNS={columns}"
        subprocess.run([os.getenv("CC", "cc"), *flags, SOURCE, "-o", library], check=True)
        gemm = ctypes.CDLL(library).gemm
    gemm.argtypes = [ctypes.c_int] * 3 + [ctypes.c_void_p] * 3
    return gemm


@functools.lru_cache(maxsize=1)  # a problem's candidates come together
def operands(problem):
    """Small whole numbers, whose product is exact in any order of summing."""
    m, n, k, batch = problem.shape
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-2, 3, (batch, *size), np.int8).astype(np.float32) for size in ((m, k), (k, n)))
    return a, b, np.einsum("imk,ikn->imn", a, b)  # not BLAS, whose idle threads would disturb the timing


def measure(problem, candidate):
    gemm, (a, b, expected) = kernel(**candidate), operands(problem)
    c = np.full_like(expected, np.nan)
    products = [[matrix.ctypes.data for matrix in matrices] for matrices in zip(a, b, c, strict=True)]
    started = time.perf_counter()
    for addresses in products:
        gemm(problem.m, problem.n, problem.k, *addresses)
    seconds = time.perf_counter() - started
    if not np.array_equal(c, expected):
        raise ArithmeticError("the product is wrong")
    return seconds * 1e6
