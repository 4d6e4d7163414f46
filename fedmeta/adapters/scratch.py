"""Learning from the support set alone. A defence that is no more accurate has gained nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fedmeta.adapters.base import Role
from fedmeta.adapters.predictors import Predictor, Rule, cosine_to_class_means
from fedmeta.adapters.tuning import Episode, Fit, Tuning
from fedmeta.core.arrays import Floats, Indices, Rng
from fedmeta.core.settings import setting
from fedmeta.data.augment import shifted
from fedmeta.data.episodes import Examples
from fedmeta.learning.choice import blank_engine
from fedmeta.learning.engines.base import Engine
from fedmeta.models.base import Model


@dataclass
class Shifted(Tuning):
    """Supervised steps on randomly shifted images, and then cosines to class means."""

    uses_head = True

    steps: int = 100
    shift: int = setting(2, "The most pixels that an image is moved by.", (0, 14))

    def begin(self, episode: Episode) -> tuple[Fit, Rule]:
        def fit(batches: Indices) -> None:
            chosen, in_order = batches.ravel(), np.arange(batches.size).reshape(batches.shape)
            moved = shifted(episode.rng, episode.support.images[chosen], self.shift)
            labels = episode.support.labels[chosen]
            episode.engine.fit(episode.learner, moved, labels, in_order, self.rate)

        return fit, cosine_to_class_means


@dataclass
class Scratch(Shifted):
    name = "scratch"
    about = "learns from a random start on the shifted support set alone"
    role = Role.CONTROL
    subject = "Training from scratch on the support set"
    uses_weights = False

    def trace(
        self, engine: Engine, weights: Floats, support: Examples, rng: Rng, stops: Sequence[int]
    ) -> Iterator[Predictor]:
        return super().trace(blank_engine(engine), weights, support, rng, stops)

    def start(self, model: Model, weights: Floats, rng: Rng) -> Floats:
        return model.initialize(rng)
