"""Pick the fastest GEMM for a shape from decision trees trained on real timings.

The names in `__all__` and the command line are public. Submodules are private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from mlgo.errors import FormatError, MlgoError, MlgoWarning
from mlgo.gemm.config import Config, Strategy
from mlgo.gemm.problem import Problem
from mlgo.trees.load import Heuristics

if TYPE_CHECKING:
    from mlgo.learn.selector import KernelSelector
    from mlgo.runtime.predictor import Predictor
    from mlgo.runtime.quantized import Quantized
    from mlgo.workflows.python_api import tune

__version__ = "0.2.0"
__all__ = [
    "Config",
    "FormatError",
    "Heuristics",
    "KernelSelector",
    "MlgoError",
    "MlgoWarning",
    "Predictor",
    "Problem",
    "Quantized",
    "Strategy",
    "tune",
]

# Imported on first use, so that nobody waits for numpy who does not need it.
_LAZY = {
    "KernelSelector": "mlgo.learn.selector",
    "Predictor": "mlgo.runtime.predictor",
    "Quantized": "mlgo.runtime.quantized",
    "tune": "mlgo.workflows.python_api",
}

if not TYPE_CHECKING:  # a checker would take any misspelt name for one of these

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'mlgo' has no attribute {name!r}")
        globals()[name] = value = getattr(import_module(_LAZY[name]), name)
        return value
