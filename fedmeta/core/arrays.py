"""Array types shared by the NumPy layers."""

import math

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Indices = NDArray[np.int64]
Pixels = NDArray[np.uint8]
Rng = np.random.Generator


def length(vector: Floats) -> float:
    """Return the L2 norm. The last bits of `linalg.norm` depend on the number of threads."""
    return math.sqrt(np.square(vector, dtype=np.float64).sum())
