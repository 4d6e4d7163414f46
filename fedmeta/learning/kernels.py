"""The compiled loops of Muon's step. It is imported when needed, since Numba is slow to load."""

from pathlib import Path

import numpy as np

from fedmeta.arrays import Floats, Indices
from fedmeta.jit import Compiler

kernel = Compiler(Path(__file__))

# Conv4 stores a filter's outputs side by side, so this many rows share their cache lines.
_ROWS = 16


@kernel
def gather(out: Floats, values: Floats, places: Indices) -> None:
    """out = values[places], for a matrix of places."""
    for first in range(0, len(places), _ROWS):
        for column in range(places.shape[1]):
            for row in range(first, min(first + _ROWS, len(places))):
                out[np.uint64(row), column] = values[places[np.uint64(row), column]]


@kernel
def subtract(values: Floats, places: Indices, steps: Floats, rate: float) -> None:
    """values[places] -= rate * steps, for a matrix of places."""
    size = np.float32(rate)
    for first in range(0, len(places), _ROWS):
        for column in range(places.shape[1]):
            for row in range(first, min(first + _ROWS, len(places))):
                values[places[np.uint64(row), column]] -= size * steps[np.uint64(row), column]


@kernel
def look_ahead(out: Floats, velocity: Floats, gradient: Floats, momentum: float) -> None:
    """Update the velocity, and give `out` Nesterov's direction."""
    kept, fresh = np.float32(momentum), np.float32(1 - momentum)
    for i in range(len(gradient)):
        velocity[i] += fresh * (gradient[i] - velocity[i])
        out[i] = gradient[i] + kept * (velocity[i] - gradient[i])
