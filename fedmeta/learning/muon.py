"""Muon (Jordan and others, 2024): momentum, with each weight matrix's step made orthogonal.

A fresh network learns as much from it in a thousand steps as from several thousand of Adam's.
PyTorch's own takes only two-dimensional tensors, and the cpu engine does not load PyTorch.
"""

from collections import defaultdict
from typing import Any

import numpy as np

from fedmeta.arrays import Floats
from fedmeta.learning.models.base import Model
from fedmeta.learning.state import Learner

MOMENTUM, BETA2, EPSILON = 0.9, 0.99, 1e-8
VECTOR_RATE = 0.1  # of the matrices' rate. Biases and scales take Adam's steps.
NEWTON_SCHULZ, ITERATIONS = (3.4445, -4.775, 2.0315), 5


def starting_from(weights: Floats) -> Learner:
    """Return the state for an engine that runs Muon itself: the velocity, and then the squares."""
    return Learner(weights.copy(), np.zeros(2 * len(weights), np.float32))


class Muon:
    """Updates the embedding's part of `weights` in place."""

    def __init__(self, model: Model, weights: Floats) -> None:
        numbers: Any = np.arange(model.parameters, dtype=np.uint32)
        places = model.tensors(numbers)
        vectors, matrices = [numbers[:0]], defaultdict(list)
        for name, shape in model.embedding_shapes.items():
            if len(shape) < 2:
                vectors.append(places[name].ravel())
            else:
                matrix = places[name].reshape(shape[0], -1)
                matrices[matrix.shape].append(matrix)
        # Where the tensors lie in the flat vector. Matrices of one shape take their step together.
        self._vectors = np.concatenate(vectors)
        self._stacks: list[tuple[int, Any]] = [
            (len(same), np.ascontiguousarray(np.concatenate(same))) for same in matrices.values()
        ]
        self._weights, self._steps = weights, 0
        self._velocity, self._directions = np.zeros((2, len(weights)), np.float32)
        self._squares = np.zeros(len(self._vectors), np.float32)

    def step(self, gradient: Floats, rate: float) -> None:
        from fedmeta.learning import kernels

        if gradient.shape != self._weights.shape:
            raise ValueError("the gradient does not have the model's size")
        self._steps += 1
        kernels.look_ahead(self._directions, self._velocity, gradient, MOMENTUM)
        for count, places in self._stacks:
            stack = np.empty(places.shape, np.float32)
            kernels.gather(stack, self._directions, places)
            steps = orthogonalised(stack.reshape(count, -1, places.shape[1]))
            rows = np.ascontiguousarray(steps).reshape(places.shape)
            kernels.subtract(self._weights, places, rows, rate)
        vectors = self._vectors
        self._squares += (1 - BETA2) * (np.square(gradient[vectors]) - self._squares)
        deviation = np.sqrt(self._squares / (1 - BETA2**self._steps)) + EPSILON
        self._weights[vectors] -= VECTOR_RATE * rate * self._directions[vectors] / deviation


def orthogonalised(matrices: Floats) -> Floats:
    """Return a matrix, or a stack of them, with all but the smallest singular values near to 1.

    The Newton-Schulz iteration runs on the Gram matrix, which is far smaller for a convolution.
    """
    rows, columns = matrices.shape[-2:]
    if rows > columns:
        return orthogonalised(matrices.swapaxes(-1, -2)).swapaxes(-1, -2)
    gram = (matrices @ matrices.swapaxes(-1, -2)).astype(np.float64)
    size = np.trace(gram, axis1=-2, axis2=-1)[..., None, None] + 1e-30
    gram, product = gram / size, 1 / np.sqrt(size)
    constant, linear, square = NEWTON_SCHULZ
    for iteration in range(ITERATIONS):
        factor = linear * gram
        factor.reshape(-1, rows * rows)[:, :: rows + 1] += constant
        factor += square * gram @ gram
        product = factor @ product if iteration else factor * product
        if iteration < ITERATIONS - 1:
            gram = factor @ gram @ factor
    orthogonal: Floats = product.astype(np.float32) @ matrices
    return orthogonal
