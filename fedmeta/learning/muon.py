"""Muon (Jordan and others, 2024): momentum, with each weight matrix's step made orthogonal.

A fresh network learns as much from it in a thousand steps as from several thousand of Adam's.
PyTorch's own takes only two-dimensional tensors, and the cpu engine does not load PyTorch.
"""

import numpy as np

from fedmeta.core.arrays import Floats
from fedmeta.learning.state import Learner
from fedmeta.models.base import Model

MOMENTUM, BETA2, EPSILON = 0.9, 0.99, 1e-8
VECTOR_RATE = 0.1  # of the matrices' rate. Biases and scales take Adam's steps.
NEWTON_SCHULZ, ITERATIONS = (3.4445, -4.775, 2.0315), 5


def starting_from(weights: Floats) -> Learner:
    """Return the state for an engine that runs Muon itself: the velocity, and then the squares."""
    return Learner(weights.copy(), np.zeros(2 * len(weights), np.float32))


class Muon:
    """Updates the embedding's part of `weights` in place. The tuned engines have their own."""

    def __init__(self, model: Model, weights: Floats) -> None:
        self._model, self._steps = model, 0
        self._weights = model.tensors(weights)
        self._velocity = np.zeros_like(weights)
        self._squares = model.tensors(np.zeros_like(weights))

    def step(self, gradient: Floats, rate: float) -> None:
        self._steps += 1
        self._velocity += (1 - MOMENTUM) * (gradient - self._velocity)
        nesterov = gradient + MOMENTUM * (self._velocity - gradient)
        directions, gradients = self._model.tensors(nesterov), self._model.tensors(gradient)
        for name in self._model.embedding_shapes:
            tensor, direction = self._weights[name], directions[name]
            if tensor.ndim > 1:
                matrix = orthogonalised(direction.reshape(len(tensor), -1))
                tensor -= rate * matrix.reshape(tensor.shape)
            else:
                squares = self._squares[name]
                squares += (1 - BETA2) * (np.square(gradients[name]) - squares)
                deviation = np.sqrt(squares / (1 - BETA2**self._steps))
                tensor -= VECTOR_RATE * rate * direction / (deviation + EPSILON)


def orthogonalised(matrix: Floats) -> Floats:
    """Return the matrix with all but the smallest singular values near to 1.

    The Newton-Schulz iteration runs on the Gram matrix, which is far smaller for a convolution.
    """
    rows, columns = matrix.shape
    if rows > columns:
        return orthogonalised(matrix.T).T
    gram = (matrix @ matrix.T).astype(np.float64)
    size = np.trace(gram) + 1e-30
    gram, product = gram / size, 1 / np.sqrt(size)
    constant, linear, square = NEWTON_SCHULZ
    for iteration in range(ITERATIONS):
        factor = linear * gram
        factor.flat[:: rows + 1] += constant
        factor += square * gram @ gram
        product = factor @ product if iteration else factor * product
        if iteration < ITERATIONS - 1:
            gram = factor @ gram @ factor
    orthogonal: Floats = product.astype(np.float32) @ matrix
    return orthogonal
