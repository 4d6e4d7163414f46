"""Muon (Jordan and others, 2024): momentum, with each weight matrix's step made orthogonal.

A fresh network learns as much from it in a thousand steps as from several thousand of Adam's.
PyTorch's own takes only two-dimensional tensors, and the cpu engine does not load PyTorch.
"""

import numpy as np

from fedmeta.arrays import Floats
from fedmeta.learning.models.base import Model

_MOMENTUM, _BETA2, _EPSILON = 0.9, 0.99, 1e-8
_VECTOR_RATE = 0.1  # of the matrices' rate. Biases and scales take Adam's steps.
_NEWTON_SCHULZ, _ITERATIONS = (3.4445, -4.775, 2.0315), 5


class Muon:
    """Updates the embedding's part of `weights` in place."""

    def __init__(self, model: Model, weights: Floats) -> None:
        self._model, self._steps = model, 0
        self._weights = model.tensors(weights)
        self._velocity = np.zeros_like(weights)
        self._squares = model.tensors(np.zeros_like(weights))

    def step(self, gradient: Floats, rate: float) -> None:
        self._steps += 1
        self._velocity += (1 - _MOMENTUM) * (gradient - self._velocity)
        nesterov = gradient + _MOMENTUM * (self._velocity - gradient)
        directions, gradients = self._model.tensors(nesterov), self._model.tensors(gradient)
        for name in self._model.embedding_shapes:
            tensor, direction = self._weights[name], directions[name]
            if tensor.ndim > 1:
                matrix = orthogonalised(direction.reshape(len(tensor), -1))
                tensor -= rate * matrix.reshape(tensor.shape)
            else:
                squares = self._squares[name]
                squares += (1 - _BETA2) * (np.square(gradients[name]) - squares)
                deviation = np.sqrt(squares / (1 - _BETA2**self._steps))
                tensor -= _VECTOR_RATE * rate * direction / (deviation + _EPSILON)


def orthogonalised(matrix: Floats) -> Floats:
    """Return `matrix` with its singular values moved near to 1, apart from the very smallest.

    The Newton-Schulz iteration runs on the Gram matrix, which is far smaller for a convolution.
    """
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    gram, identity = (matrix @ matrix.T).astype(np.float64), np.eye(len(matrix))
    size = np.trace(gram) + 1e-30
    gram, product = gram / size, identity / np.sqrt(size)
    constant, linear, square = _NEWTON_SCHULZ
    for _ in range(_ITERATIONS):
        factor = constant * identity + linear * gram + square * gram @ gram
        product, gram = factor @ product, factor @ gram @ factor
    orthogonal: Floats = product.astype(np.float32) @ matrix
    return orthogonal
