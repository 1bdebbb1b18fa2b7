"""`matmul` with every kind of config, and every way in which its operands reach the kernels."""

import os
import subprocess
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from pyopencl.array import to_device

from mlgo import Predictor, Quantized
from mlgo.gemm.config import from_label
from tests.runtime.operands import whole

# A config that cannot run gives way to the default, with only a warning.
pytestmark = pytest.mark.filterwarnings("error::mlgo.MlgoWarning")

KINDS = [
    ("native[4 4 4]", np.float32),
    ("reshaped-only-rhs[4 8 4 1 0 0 0]", np.uint8),
    ("reshaped-only-rhs[4 4 4 1 0 0 1]", np.float32),
    ("reshaped-only-rhs[2 4 8 2 1 1 1]", np.float16),
    ("reshaped[4 4 4 2 2 1 1 0 0]", np.float32),
    ("reshaped[4 4 4 2 2 1 1 1 1]", np.float32),
]


@pytest.mark.parametrize(("label", "dtype"), KINDS)
@pytest.mark.usefixtures("shared_builds")
@settings(max_examples=4, phases=[Phase.generate])
@given(st.tuples(st.integers(2, 20), st.integers(8, 40), st.integers(8, 40), st.integers(1, 3)))
def test_any_config_is_right_with_and_without_prepared_weights_and_the_pool(
    one_leaf, queue, label, dtype, shape
):
    (m, n, k, batch), config = shape, from_label(label)
    a, b = (np.abs(whole(*sizes)).astype(dtype) for sizes in ((batch, m, k), (k, n)))
    wrap = (lambda values: Quantized(values, 1, 0)) if dtype == np.uint8 else lambda values: values
    file, x, on_device = (
        one_leaf(config.strategy, config.leaf),
        wrap(to_device(queue, a)),
        wrap(to_device(queue, b)),
    )
    for pool, reuse in product((True, False), repeat=2):
        with Predictor(file, memory_pool=pool, reuse_weights=reuse) as predictor:
            for right in wrap(b), on_device, predictor.prepare(wrap(b)):
                for found in predictor.matmul(x, right), predictor.bind(x, right)():
                    np.testing.assert_array_equal(found.get(), a.astype(int) @ b.astype(int))


def test_configs_and_queues_on_intels_runtime(intel_opencl):
    """There an image is a view of a buffer, and a context is freed as soon as nothing holds it."""
    files = [__file__, Path(__file__).with_name("test_queues.py")]
    command = [sys.executable, "-m", "pytest", *files, "-qx", "-k", "not intels_runtime"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | intel_opencl, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
