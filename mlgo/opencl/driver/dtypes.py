"""Our data types as numpy's."""

from typing import Any

import numpy as np

INPUT_TYPES: dict[str, np.dtype[Any]] = {
    "f32": np.dtype("float32"),
    "f16": np.dtype("float16"),
    "qasymm8": np.dtype("uint8"),
}
OUTPUT_TYPES = INPUT_TYPES | {"qasymm8": np.dtype("int32")}
