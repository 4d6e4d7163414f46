"""Prototypical and matching networks, whose losses compare the features of an episode."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from fedmeta.core.arrays import Floats
from fedmeta.core.settings import positive, setting
from fedmeta.data.episodes import Examples
from fedmeta.learning.algorithms.episodic import Episodic
from fedmeta.learning.engines.base import Engine
from fedmeta.learning.losses import query_loss_gradient, support_loss_gradient


class Prototypical(Episodic):
    """Snell, Swersky and Zemel (2017)."""

    name = "prototypical"
    about = "represents each class by the mean of its support features"
    adapter = "prototypes"

    def gradient(
        self, engine: Engine, weights: Floats, support: Examples, queries: Examples
    ) -> Floats:
        loss = partial(query_loss_gradient, labels=support.labels, answers=queries.labels)
        return engine.gradient(weights, np.concatenate([support.images, queries.images]), loss)


@dataclass
class MatchingNetwork(Episodic):
    """Vinyals and others (2016), without the full context embeddings."""

    name = "matching"
    about = "lets a query attend to the support set by cosine"
    adapter = "attention"

    scale: float = setting(10.0, "What a matching network multiplies its cosines by.", positive(80))

    def gradient(
        self, engine: Engine, weights: Floats, support: Examples, queries: Examples
    ) -> Floats:
        loss = partial(
            support_loss_gradient, labels=support.labels, answers=queries.labels, scale=self.scale
        )
        return engine.gradient(weights, np.concatenate([support.images, queries.images]), loss)
