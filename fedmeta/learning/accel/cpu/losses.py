"""The gradients of `embedding_mse` and `MatchingLoss`, compiled.

Features are (image, width), and the width is a multiple of 64.
"""

import math

import numpy as np

from fedmeta.core.arrays import Floats
from fedmeta.learning.accel.cpu.jit import kernel
from fedmeta.learning.accel.cpu.simd import fma, full64, load64, store, total


@kernel
def loss_backward(
    gradient: Floats, features: Floats, wanted: Floats, peers: Floats, copies: bool, scale: float
) -> None:
    """Differentiate the distance from `wanted`, or else matching `peers`. Overwrites `features`."""
    images, width = features.shape
    inverse_lengths = np.empty(images, np.float32)
    for image in range(images):
        length = math.sqrt(_dot(features, image, features, image))
        inverse_lengths[image] = 1 / (1e-12 if length < 1e-12 else length)
        for i in range(image * width, (image + 1) * width, 64):
            store(features, i, load64(features, i) * full64(inverse_lengths[image]))

    if copies:
        for i in range(0, images * width, 64):
            store(gradient, i, (load64(features, i) - load64(wanted, i)) * full64(2 / images))
    else:
        _peers_backward(gradient, features, peers, scale)

    for image in range(images):
        along = full64(_dot(gradient, image, features, image))
        for i in range(image * width, (image + 1) * width, 64):
            across = load64(gradient, i) - along * load64(features, i)
            store(gradient, i, across * full64(inverse_lengths[image]))


@kernel
def _peers_backward(gradient: Floats, units: Floats, wanted: Floats, scale: float) -> None:
    images, width = units.shape
    table = np.empty((images, images), np.float32)  # logits, and then the gradient by them
    for image in range(images):
        table[image, image] = -np.inf
        for peer in range(image):
            table[image, peer] = table[peer, image] = scale * _dot(units, image, units, peer)
    for image in range(images):
        top, mass = np.float32(-np.inf), np.float32(0)
        for peer in range(images):
            top = max(top, table[image, peer])
        for peer in range(images):
            table[image, peer] = math.exp(table[image, peer] - top)
            mass += table[image, peer]
        is_alone = wanted[image].max() == 0  # in its class, so that it has nothing to find
        for peer in range(images):
            table[image, peer] = 0 if is_alone else table[image, peer] / mass - wanted[image, peer]
    for image in range(images):
        for i in range(0, width, 64):
            sums = full64(0)
            for peer in range(images):
                weight = full64(table[image, peer] + table[peer, image])
                sums = fma(weight, load64(units, peer * width + i), sums)
            store(gradient, image * width + i, sums * full64(scale / images))


@kernel
def _dot(first: Floats, row: int, second: Floats, other: int) -> float:
    width, sums = first.shape[1], full64(0)
    for i in range(0, width, 64):
        sums = fma(load64(first, row * width + i), load64(second, other * width + i), sums)
    result: float = total(sums)
    return result
