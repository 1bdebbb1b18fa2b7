"""Timings are kept by kernel version, so the version must change with whatever can move a time."""

import hashlib
import re
from importlib.resources import files
from itertools import product

from mlgo import Problem
from mlgo.gemm.config import from_label
from mlgo.gemm.problem import DTYPES
from mlgo.opencl.families import any_tile, usual_tiles
from mlgo.opencl.families.matrix import matrix_config
from mlgo.opencl.plan import KERNEL_VERSION, make_plan, variant_of
from tests.opencl.products import LABELS
from tests.opencl.test_rules import CPU, DESKTOP, HOPPER, MATRIX, MOBILE

DIGESTS = {"1": "6fa959951e772b69", "2": "976aa9f80752c743", "3": "63feb287ce31b9e6", "4": "102cee73aef6cb54"}


def sources():
    """Less their comments and layout. `gather` only copies a strided operand, and is never timed."""
    for file in sorted((files("mlgo.opencl") / "kernels").iterdir(), key=lambda file: file.name):
        if file.name != "gather.cl":
            yield " ".join(re.sub("//.*", "", file.read_text()).split())


def launches():
    sizes = 1, 49, 512, 4096
    for device, dtype, *shape in product((DESKTOP, MATRIX, HOPPER, MOBILE, CPU), DTYPES, sizes, sizes, sizes):
        tiles = (
            any_tile(dtype),
            matrix_config(dtype, 8, 8),
            *usual_tiles(dtype, warp_groups=device.warp_groups),
        )
        for config in tiles if device.matrix else map(from_label, LABELS[:-1]):
            plan = make_plan(device, Problem(*shape, dtype=dtype), config)
            yield f"{plan.launch} {plan.grid} {plan.local_bytes} {variant_of(plan)}"


def test_the_version_changes_with_the_sources_and_the_launch_rule():
    digest = hashlib.sha256("\n".join((*sources(), *launches())).encode()).hexdigest()[:16]
    assert DIGESTS.get(KERNEL_VERSION) == digest, (
        "The kernels or their launches have changed. If a time can move, raise KERNEL_VERSION and add its "
        "digest here; if none can, replace this version's digest."
    )
