"""The Python that the page offers for using a file. It runs as it stands."""

from mlgo.gemm.ip import device_ip
from mlgo.gemm.problem import Problem
from mlgo.timings.setup import Setup

_NUMPY_TYPES = {"f32": "float32", "f16": "float16", "qasymm8": "uint8"}


def snippet(file: str, ip: str, setup: Setup, problem: Problem) -> str:
    """One call of `problem`, with its weights prepared beforehand, as every timing assumes."""
    m, n, k, b = problem.shape
    batch = (b,) if b > 1 else ()
    a, w = (f"np.ones({(*batch, *size)}, np.{_NUMPY_TYPES[problem.dtype]})" for size in ((m, k), (k, n)))
    if problem.dtype == "qasymm8":
        a, w = (f"mlgo.Quantized({values}, scale=1.0, zero_point=0)" for values in (a, w))
    named = f", ip={ip!r}" if ip and (setup.is_table or ip != device_ip(setup.device)) else ""
    return f"""\
import mlgo
import numpy as np

a = {a}
w = {w}
with mlgo.Predictor({file!r}{named}) as predictor:
    weights = predictor.prepare(w)  # once: the times above do not count packing the weights
    c = predictor.matmul(a, weights)"""
