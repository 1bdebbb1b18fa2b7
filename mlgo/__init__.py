"""Pick the fastest GEMM for a shape from decision trees trained on real timings.

The names in `__all__` and the command line are public. Submodules are private.
"""

from mlgo.errors import FormatError, MlgoError
from mlgo.gemm.config import Config, Strategy
from mlgo.gemm.problem import Problem
from mlgo.heuristics.heuristics import Heuristics

__version__ = "0.1.0"
__all__ = ["Config", "FormatError", "Heuristics", "MlgoError", "Problem", "Strategy"]
