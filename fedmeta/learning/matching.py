"""Cosine attention over a support set, in NumPy."""

import numpy as np

from fedmeta.arrays import Floats, Indices


def _lengths(features: Floats) -> Floats:
    lengths: Floats = np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-12)
    return lengths


def cosines(queries: Floats, keys: Floats) -> Floats:
    return (queries / _lengths(queries)) @ (keys / _lengths(keys)).T


def attention(queries: Floats, support: Floats) -> Floats:
    """Return softmax_i(cos(query, support_i)), of shape (queries, support)."""
    weights: Floats = np.exp(cosines(queries, support))
    weights /= weights.sum(axis=1, keepdims=True)
    return weights


def matching_loss_gradient(features: Floats, labels: Indices, batch: Indices) -> Floats:
    """Differentiate the mean of -log P(y | x) over `features[batch]`, by all of `features`."""
    lengths = _lengths(features)
    units = features / lengths
    weights = attention(features[batch], features)
    correct = weights * (labels[batch, None] == labels)
    by_cosine = (weights - correct / correct.sum(axis=1, keepdims=True)) / len(batch)
    by_unit = by_cosine.T @ units[batch]
    np.add.at(by_unit, batch, by_cosine @ units)
    gradient: Floats = (by_unit - units * (by_unit * units).sum(axis=1, keepdims=True)) / lengths
    return gradient
