"""The gradient of the supervised head's loss, on any engine."""

import numpy as np

from fedmeta.core.arrays import Floats
from fedmeta.data.episodes import Examples
from fedmeta.learning.engines.base import Engine
from fedmeta.learning.losses import softmax


def supervised_gradient(engine: Engine, weights: Floats, examples: Examples) -> Floats:
    """Differentiate the head's mean cross-entropy by all the weights."""
    tensors, by_head = engine.model.tensors(weights), []

    def by_features(features: Floats) -> Floats:
        by_logit = softmax(features @ tensors["head.weight"].T + tensors["head.bias"])
        by_logit[np.arange(len(features)), examples.labels] -= 1
        by_logit /= len(features)
        by_head.extend([(by_logit.T @ features).ravel(), by_logit.sum(axis=0)])
        return by_logit @ tensors["head.weight"]

    gradient = engine.gradient(weights, examples.images, by_features)
    gradient[engine.model.offsets[-3] :] = np.concatenate(by_head)
    return gradient
