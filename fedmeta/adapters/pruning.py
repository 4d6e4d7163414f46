"""The pruning half of fine-pruning (Liu, Dolan-Gavitt and Garg, 2018)."""

import numpy as np

from fedmeta.arrays import Floats
from fedmeta.config.schema import PruningConfig
from fedmeta.data.episodes import ROTATIONS, Examples, sample_classes
from fedmeta.data.split import Characters
from fedmeta.learning.engines.base import Engine
from fedmeta.learning.matching import cosines
from fedmeta.learning.models.conv4 import BLOCKS, FILTERS
from fedmeta.learning.prototypes import class_means
from fedmeta.workers import raise_if_stopped

VALIDATION_EPISODES = 40
_SHOTS = 5  # and as many queries


def prune(
    engine: Engine,
    weights: Floats,
    own: Characters,
    rng: np.random.Generator,
    settings: PruningConfig,
) -> Floats:
    """Switch off the last block's channels, least active first, while accuracy holds.

    Activity and accuracy are measured on episodes of `own`. A meta-model has no fixed classes,
    so accuracy is by cosine to class means. A channel whose scale and shift are 0 gets no
    gradient through ReLU, so fine-tuning leaves it off.
    """
    ways = min(engine.model.ways, ROTATIONS * len(own))
    labels, episodes = np.repeat(np.arange(ways), _SHOTS), []
    for _ in range(VALIDATION_EPISODES):
        raise_if_stopped()
        classes = sample_classes(rng, own, ways, 2 * _SHOTS)
        halves = [drawings[:_SHOTS] for drawings in classes] + [d[_SHOTS:] for d in classes]
        episodes.append(engine.embed(weights, Examples.of_classes(halves).images, len(labels)))
    features = np.reshape(episodes, (VALIDATION_EPISODES, 2, len(labels), FILTERS, -1))
    by_activity = np.argsort(features.mean(axis=(0, 1, 2, 4)), kind="stable")

    def accuracy(pruned: int) -> float:
        kept = features[:, :, :, by_activity[pruned:]].reshape(*features.shape[:3], -1)
        scores = [cosines(queries, class_means(support, labels)) for support, queries in kept]
        return float(np.mean(np.argmax(scores, axis=2) == labels))

    least, count = accuracy(0) - settings.accuracy_drop, 0
    while count < FILTERS - 1 and accuracy(count + 1) >= least:
        count += 1
    pruned = weights.copy()
    for name in ("weight", "bias"):
        engine.model.tensors(pruned)[f"embedding.{BLOCKS - 1}.norm.{name}"][by_activity[:count]] = 0
    return pruned
