"""Runs one plan on the test operands."""

from collections.abc import Callable
from functools import partial

import pyopencl as cl

from mlgo.opencl.driver.commands import enqueue
from mlgo.opencl.driver.context import Context
from mlgo.opencl.driver.operator import Destination, Gemm, Packed
from mlgo.opencl.timing.operands import TEST_JOB, TestOperands

Call = Callable[[], list[cl.Event]]


class PlanRunner:
    def __init__(self, context: Context, operands: TestOperands, gemm: Gemm) -> None:
        self.gemm, self.plan, self.problem = gemm, gemm.plan, gemm.plan.problem
        self.out, self._lhs = operands.output(self.problem), operands.lhs(self.problem)
        self._queue, self._operands = context.queue, operands

    def pack(self, name: str = "packed rhs") -> tuple[Packed, list[cl.Event]]:
        """The weights, in the scratch buffer of that name, and the events of packing them."""
        problem = self.problem
        rhs = self._operands.rhs(problem.dtype, problem.b * problem.k * problem.n)
        packed = self.gemm.pack_rhs(rhs, TEST_JOB, partial(self._operands.scratch, name))
        return packed, enqueue(self._queue, packed.commands)

    def any_weights(self) -> Packed:
        """For a run whose product is not wanted. Its time does not depend on the order of the values."""
        if self.plan.rhs.image:
            return self.pack()[0]
        return Packed(
            self._operands.rhs(self.problem.dtype, self.plan.rhs.values * self.plan.rhs_batches), []
        )

    def call(self, weights: Packed) -> Call:
        """What enqueues one run."""
        allocate = partial(self._operands.scratch, "packed lhs")
        commands = self.gemm.multiply(self._lhs, weights, Destination(self.out), TEST_JOB, allocate)
        return partial(enqueue, self._queue, commands)
