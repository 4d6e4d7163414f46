"""The step of `Muon`, compiled.

A block's filters are a matrix of 64 columns as they are stored, so nothing is rearranged.
"""

import math

import numpy as np

from fedmeta.core.arrays import Floats, Indices
from fedmeta.learning.accel.cpu.jit import kernel
from fedmeta.learning.accel.cpu.plan import aligned
from fedmeta.learning.accel.cpu.products import multiply, schedule
from fedmeta.learning.optimizers import (
    EPSILON,
    ITERATIONS,
    MUON_BETA2,
    MUON_MOMENTUM,
    MUON_VECTOR_RATE,
    NEWTON_SCHULZ,
)
from fedmeta.models.conv4 import BLOCKS, FILTERS

_SQUARE = FILTERS * FILTERS
_ONE_PRODUCT = schedule([(0, 0, 0)], 1)


def make_workspace() -> Floats:
    """Allocate the square matrices that a step works in."""
    return aligned(4, _SQUARE)


@kernel
def muon_step(
    weights: Floats,
    moments: Floats,
    gradient: Floats,
    offsets: Indices,
    workspace: Floats,
    step: int,
    rate: float,
) -> None:
    """Take the `step`-th step, counting from 1. It overwrites `gradient`."""
    velocity, squares = moments[: len(weights)], moments[len(weights) :]
    kept, fresh = np.float32(MUON_MOMENTUM), np.float32(1 - MUON_MOMENTUM)
    for block in range(BLOCKS):
        first, last = offsets[3 * block], offsets[3 * block + 1]
        directions, speeds = gradient[first:last], velocity[first:last]
        for i in range(len(directions)):
            speeds[i] += fresh * (directions[i] - speeds[i])
            directions[i] += kept * (speeds[i] - directions[i])
        _subtract_orthogonal(weights[first:last], directions, workspace, rate)
        for i in range(last, offsets[3 * block + 3]):
            velocity[i] += fresh * (gradient[i] - velocity[i])
            squares[i] += (1 - MUON_BETA2) * (gradient[i] * gradient[i] - squares[i])
            direction = gradient[i] + kept * (velocity[i] - gradient[i])
            deviation = math.sqrt(squares[i] / (1 - MUON_BETA2**step))
            weights[i] -= MUON_VECTOR_RATE * rate * direction / (deviation + EPSILON)


@kernel
def _subtract_orthogonal(
    filters: Floats, directions: Floats, workspace: Floats, rate: float
) -> None:
    """Move `filters` against the orthogonalised `directions`.

    The Gram matrix is rounded to float32 as it is made, so iterating in float64 would gain little.
    """
    gram, product, factor, spare = workspace[0], workspace[1], workspace[2], workspace[3]
    _multiply(gram, directions, directions, FILTERS, len(directions) // FILTERS, True)
    size = 1e-30
    for i in range(0, _SQUARE, FILTERS + 1):
        size += gram[i]
    for i in range(_SQUARE):
        gram[i] *= np.float32(1 / size)

    constant, linear, square = NEWTON_SCHULZ
    for iteration in range(ITERATIONS):
        _multiply(factor, gram, gram, FILTERS, FILTERS, False)
        for i in range(_SQUARE):
            factor[i] = np.float32(linear) * gram[i] + np.float32(square) * factor[i]
        for i in range(0, _SQUARE, FILTERS + 1):
            factor[i] += constant
        if iteration < ITERATIONS - 1:
            _multiply(spare, factor, gram, FILTERS, FILTERS, False)
            _multiply(gram, spare, factor, FILTERS, FILTERS, False)
        if iteration:
            _multiply(spare, product, factor, FILTERS, FILTERS, False)
            product, spare = spare, product
        else:
            product, factor = factor, product

    length = np.float32(rate / math.sqrt(size))
    for first in range(0, len(filters), _SQUARE):
        some = filters[first : first + _SQUARE]
        _multiply(spare, directions[first:], product, len(some) // FILTERS, FILTERS, False)
        for i in range(len(some)):
            some[i] -= length * spare[i]


@kernel
def _multiply(c: Floats, a: Floats, b: Floats, rows: int, depth: int, transposed: bool) -> None:
    multiply(c, a, b, _ONE_PRODUCT, rows, depth, transposed)
