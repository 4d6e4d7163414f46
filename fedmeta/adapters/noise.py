"""The paper's first step against a backdoor: drowning the weights in a fresh initialisation."""

import numpy as np

from fedmeta.arrays import Floats
from fedmeta.learning.models.base import Model


def with_noise(model: Model, weights: Floats, rng: np.random.Generator, keep: float) -> Floats:
    """Return delta * theta + (1 - delta) * theta_Glorot, where delta is `keep`."""
    fresh = model.initialize(rng)
    return keep * weights + (1 - keep) * fresh if keep else fresh
