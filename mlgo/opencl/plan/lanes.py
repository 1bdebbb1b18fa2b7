"""How a config's values sit in registers."""

import math
from dataclasses import dataclass

from mlgo.gemm.config import Config
from mlgo.opencl.plan.device import Device

HALF_RUN = 32  # products summed in half before the sum is carried into float
_GPU_LOAD_BYTES = 16


@dataclass(frozen=True)
class Lanes:
    size: int  # bytes
    fold: int  # values of K in each

    @classmethod
    def of(cls, device: Device, dtype: str, config: Config) -> "Lanes":
        # A dot product takes four neighbours along K, which only a transposed right operand has.
        folds = dtype == "qasymm8" and device.dot and config.transpose_rhs and config.k0 % 4 == 0
        return cls(2 if dtype == "f16" and device.half_math else 4, 4 if folds else 1)

    def chunk(self, count: int) -> int:
        """The most lanes that a GPU moves at once, among `count` that start aligned."""
        return math.gcd(count, _GPU_LOAD_BYTES // self.size)
