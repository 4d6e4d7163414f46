"""Some steps on a loss of the embedding, as arrays that a kernel can read."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fedmeta.core.arrays import Floats, Indices
from fedmeta.learning.losses import Loss, MatchingLoss
from fedmeta.models.base import Model


class Targets(NamedTuple):
    """Each step has both losses, one of which has no weight. So one kernel serves both."""

    images: Floats  # (step, image, ...)
    features: Floats  # what `embedding_mse` is to reach
    peers: Floats  # the attention that a `MatchingLoss` is to reach
    numbers: Floats  # (step, 3): the former's weight, the latter's scale, and the learning rate

    @classmethod
    def of(
        cls, model: Model, images: Floats, targets: NDArray[Any], loss: Loss, rates: Sequence[float]
    ) -> Self:
        steps, count = images.shape[:2]
        sizes = (count, model.features), (count, count), (3,)
        features, peers, numbers = (np.zeros((steps, *size), np.float32) for size in sizes)
        numbers[:, 2] = rates
        if isinstance(loss, MatchingLoss):
            peers[:], numbers[:, 1] = _same_class(targets), loss.scale
        else:
            features[:], numbers[:, 0] = targets, 1
        return cls(images, features, peers, numbers)


def _same_class(labels: Indices) -> Floats:
    """Spread each image's attention evenly over the others of its class, in each step."""
    peers = (labels[:, :, None] == labels[:, None]) & ~np.eye(labels.shape[1], dtype=bool)
    shares: Floats = peers / np.maximum(peers.sum(axis=2, keepdims=True, dtype=np.float32), 1)
    return shares
