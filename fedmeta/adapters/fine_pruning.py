"""Fine-pruning (Liu, Dolan-Gavitt and Garg, 2018)."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fedmeta.adapters.base import FORWARD_COST
from fedmeta.adapters.finetune import Finetune
from fedmeta.core.arrays import Floats, Rng
from fedmeta.core.settings import setting
from fedmeta.core.workers import raise_if_stopped
from fedmeta.data.episodes import ROTATIONS, Examples, pick_classes
from fedmeta.data.split import Characters
from fedmeta.learning.algorithms.base import Trainer
from fedmeta.learning.engines.base import Engine
from fedmeta.learning.losses import class_means, cosines
from fedmeta.learning.state import IMAGES_PER_STEP
from fedmeta.models.base import Model
from fedmeta.models.conv4 import BLOCKS, FILTERS, Conv4

VALIDATION_EPISODES = 40
_SHOTS = 5  # and as many queries


@dataclass
class FinePruning(Finetune):
    name = "fine_pruning"
    about = "prunes the last block's least active channels, then takes supervised steps"
    fine_tunes = False

    accuracy_drop: float = setting(0.04, "The most that pruning may cost the client.", (0, 1))

    def prepare(self, engine: Engine, weights: Floats, classes: Characters, rng: Rng) -> Floats:
        """Switch off the last block's channels, least active first, while accuracy holds.

        Activity and accuracy are measured on episodes of `classes`. A meta-model has no fixed
        classes, so accuracy is by cosine to class means. A channel whose scale and shift are 0
        gets no gradient through ReLU, so fine-tuning leaves it off.
        """
        ways = min(engine.model.ways, ROTATIONS * len(classes))
        labels, episodes = np.repeat(np.arange(ways), _SHOTS), []
        for _ in range(VALIDATION_EPISODES):
            raise_if_stopped()
            drawn = [pick.images(classes) for pick in pick_classes(rng, classes, ways, 2 * _SHOTS)]
            halves = [each[:_SHOTS] for each in drawn] + [each[_SHOTS:] for each in drawn]
            episodes.append(engine.embed(weights, Examples.of_classes(halves).images, len(labels)))
        features = np.reshape(episodes, (VALIDATION_EPISODES, 2, len(labels), FILTERS, -1))
        by_activity = np.argsort(features.mean(axis=(0, 1, 2, 4)), kind="stable")

        def accuracy(pruned: int) -> float:
            kept = features[:, :, :, by_activity[pruned:]].reshape(*features.shape[:3], -1)
            scores = [cosines(queries, class_means(support, labels)) for support, queries in kept]
            return float(np.mean(np.argmax(scores, axis=2) == labels))

        least, count = accuracy(0) - self.accuracy_drop, 0
        while count < FILTERS - 1 and accuracy(count + 1) >= least:
            count += 1
        pruned = weights.copy()
        tensors = engine.model.tensors(pruned)
        for name in ("weight", "bias"):
            tensors[f"embedding.{BLOCKS - 1}.norm.{name}"][by_activity[:count]] = 0
        return pruned

    def preparation_cost(self) -> float:
        return VALIDATION_EPISODES * 50 * FORWARD_COST / IMAGES_PER_STEP

    @classmethod
    def problems(cls, model: type[Model], algorithm: type[Trainer]) -> Iterator[str]:
        if not issubclass(model, Conv4):
            yield "The adapter fine_pruning prunes Conv4's last block, which your model lacks."
