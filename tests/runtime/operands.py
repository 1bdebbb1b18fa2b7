import numpy as np

rng = np.random.default_rng(0)


def whole(*shape, dtype=np.float32):
    """Small whole numbers, whose products are exact."""
    return rng.integers(-3, 4, shape).astype(dtype)
