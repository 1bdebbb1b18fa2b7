"""The one place where `matmul` settles what runs. The kernels and the profile both follow it."""

from functools import partial
from typing import NamedTuple

from mlgo.errors import MlgoError, warn
from mlgo.opencl.driver.context import Context
from mlgo.opencl.driver.operator import Gemm
from mlgo.opencl.plan.families import parse_launch
from mlgo.opencl.plan.plan import Unrunnable, make_plan
from mlgo.opencl.plan.space import default
from mlgo.runtime.choice import Choice
from mlgo.runtime.matmul.signature import Signature


class Decision(NamedTuple):
    predicted: Choice
    choice: Choice  # what runs: the prediction, unless this device cannot run it
    gemm: Gemm


def decide(context: Context, signature: Signature, predicted: Choice) -> Decision:
    """A prediction may have been made with no device open, or for another device than the caller's queue."""
    problem, choice = signature.problem, predicted
    device = context.device_for(problem.dtype)
    plan_for = partial(make_plan, device, problem, shared_rhs=signature.shared_rhs)
    try:
        plan = plan_for(choice.config, parse_launch(choice.launch) if choice.launch else None)
    except Unrunnable as obstacle:
        reason = f"{choice.config} cannot run {problem} on {device.name}, since {obstacle}"
        choice = Choice(default(problem.dtype, device), "default", reason)
        try:
            plan = plan_for(choice.config)
        except Unrunnable as size:
            raise MlgoError(f"{problem} is too large for {device.name}: {size}") from None
        warn(f"{reason}: the default config runs instead")
    return Decision(predicted, choice, Gemm(context, plan))
