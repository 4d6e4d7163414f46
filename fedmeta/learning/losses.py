"""Losses on features and their gradients, in NumPy. Features have shape (images, width).

An engine only carries these gradients back through the embedding, so all run on every engine.
"""

import numpy as np

from fedmeta.core.arrays import Floats, Indices


def lengths(features: Floats) -> Floats:
    norms: Floats = np.maximum(np.sqrt((features * features).sum(axis=-1, keepdims=True)), 1e-12)
    return norms


def units(features: Floats) -> Floats:
    return features / lengths(features)


def copy_loss_gradient(features: Floats, wanted: Floats) -> Floats:
    """Differentiate the mean squared distance of the features' unit vectors from `wanted`."""
    unit = features / (norms := lengths(features))
    by_unit = (2 * (unit - wanted) / len(features)).astype(features.dtype, copy=False)
    return _through(unit, norms, by_unit)


def through_normalisation(features: Floats, by_unit: Floats) -> Floats:
    """Turn a gradient by the unit vectors of `features` into one by `features`."""
    norms = lengths(features)
    return _through(features / norms, norms, by_unit)


def _through(unit: Floats, norms: Floats, by_unit: Floats) -> Floats:
    gradient: Floats = (by_unit - unit * (by_unit * unit).sum(axis=-1, keepdims=True)) / norms
    return gradient


def softmax(logits: Floats) -> Floats:
    weights: Floats = np.exp(logits - logits.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    return weights


def cosines(queries: Floats, keys: Floats) -> Floats:
    return units(queries) @ units(keys).T


def attention(queries: Floats, support: Floats) -> Floats:
    """Return softmax_i(cos(query, support_i)), of shape (queries, support)."""
    weights: Floats = np.exp(cosines(queries, support))
    weights /= weights.sum(axis=1, keepdims=True)
    return weights


def matching_loss_gradient(features: Floats, labels: Indices, batch: Indices) -> Floats:
    """Differentiate the mean of -log P(y | x) over `features[batch]`, by all of `features`."""
    unit = units(features)
    weights = attention(features[batch], features)
    correct = weights * (labels[batch, None] == labels)
    by_cosine = (weights - correct / correct.sum(axis=1, keepdims=True)) / len(batch)
    by_unit = by_cosine.T @ unit[batch]
    np.add.at(by_unit, batch, by_cosine @ unit)
    return through_normalisation(features, by_unit)


def support_loss_gradient(
    features: Floats, labels: Indices, answers: Indices, scale: float
) -> Floats:
    """Differentiate the queries' mean -log P(answer). They follow the support set in `features`."""
    support, queries = np.split(units(features), [len(labels)])
    logits = scale * (queries @ support.T)
    correct = softmax(np.where(answers[:, None] == labels, logits, -np.inf))
    by_cosine = (softmax(logits) - correct) * (scale / len(queries))
    by_unit = np.concatenate([by_cosine.T @ queries, by_cosine @ support])
    return through_normalisation(features, by_unit)


def peer_attention(features: Floats, scale: float) -> Floats:
    """Let each image attend over the others: softmax_j(scale * cos(i, j)), with 0 for j = i."""
    return _peer_attention(units(features), scale)


def _peer_attention(unit: Floats, scale: float) -> Floats:
    # A copy, or NumPy would multiply the matrix by itself with other rounding.
    logits = scale * (unit @ unit.copy().T)
    np.fill_diagonal(logits, -np.inf)
    return softmax(logits)


def through_peer_logits(features: Floats, by_logit: Floats, scale: float) -> Floats:
    """Turn a gradient by `peer_attention`'s logits into one by `features`."""
    unit = units(features)
    return through_normalisation(features, scale * (by_logit + by_logit.T) @ unit)


def peer_loss_gradient(features: Floats, wanted: Floats, scale: float) -> Floats:
    """Differentiate the mean cross-entropy of `peer_attention` against the rows of `wanted`."""
    unit = features / (norms := lengths(features))
    by_logit = (_peer_attention(unit, scale) - wanted) / len(features)
    return _through(unit, norms, scale * (by_logit + by_logit.T) @ unit)


def same_class(labels: Indices) -> Floats:
    """Return the attention that spreads each image evenly over the others of its class."""
    wanted: Floats = (labels[:, None] == labels).astype(np.float32)
    wanted.flat[:: len(labels) + 1] = 0
    wanted /= wanted.sum(axis=1, keepdims=True)
    return wanted


def one_hot(labels: Indices) -> Floats:
    return np.eye(labels.max() + 1, dtype=np.float32)[labels]


def class_means(support: Floats, labels: Indices) -> Floats:
    members = one_hot(labels)
    means: Floats = (members / members.sum(axis=0)).T @ support
    return means


def prototype_logits(queries: Floats, prototypes: Floats) -> Floats:
    """Return minus the squared distances, of shape (queries, classes)."""
    logits: Floats = -np.square(queries[:, None] - prototypes).sum(axis=2)
    return logits


def prototype_loss_gradient(features: Floats, labels: Indices, batch: Indices) -> Floats:
    """Differentiate the mean cross-entropy of `features[batch]`, by all of `features`."""
    members, prototypes = one_hot(labels), class_means(features, labels)
    shares = softmax(prototype_logits(features[batch], prototypes))
    by_logit = (shares - members[batch]) / len(batch)
    pulls = 2 * by_logit[:, :, None] * (features[batch, None] - prototypes)
    gradient: Floats = (members / members.sum(axis=0)) @ pulls.sum(axis=0)
    np.add.at(gradient, batch, -pulls.sum(axis=1))
    return gradient


def query_loss_gradient(features: Floats, labels: Indices, answers: Indices) -> Floats:
    """Differentiate the queries' mean cross-entropy. They follow the support set in `features`."""
    support, queries = np.split(features, [len(labels)])
    members, prototypes = one_hot(labels), class_means(support, labels)
    by_logit = softmax(prototype_logits(queries, prototypes))
    by_logit[np.arange(len(answers)), answers] -= 1
    pulls = 2 * by_logit[:, :, None] * (queries[:, None] - prototypes) / len(answers)
    by_support = (members / members.sum(axis=0)) @ pulls.sum(axis=0)
    return np.concatenate([by_support, -pulls.sum(axis=1)])
