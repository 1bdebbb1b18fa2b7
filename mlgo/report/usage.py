"""The lines that use a .mlgo file or exported code. They run as they stand."""

import os
from collections.abc import Sequence

from mlgo.files import StrPath
from mlgo.gemm.ip import device_ip
from mlgo.gemm.problem import Problem
from mlgo.store.records import Setup
from mlgo.trees.code import NAME, function_names
from mlgo.trees.entry import Entry
from mlgo.trees.export import extension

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


def how_to_call(path: StrPath, entries: Sequence[Entry], *, name: str | None = None) -> str:
    """A few lines that use the code at `path`."""
    name, file = name or NAME, os.path.basename(path)
    if extension(path) != ".py":
        calls = (f"{name}_labels[{function}(m, n, k, 1)]" for function in function_names(entries, name))
        return "\n".join((f'#include "{file}"', *calls))
    module = os.path.splitext(file)[0]
    load = f"from {module} import {name}"
    if not module.isidentifier():
        load = f"{name} = runpy.run_path({os.fspath(path)!r})[{name!r}]"
    dtype = entries[0].dtype
    return f"{load}\ncandidate = {name}(m, n, k{'' if dtype == 'f32' else f', dtype={dtype!r}'})"
