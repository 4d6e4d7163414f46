"""Supervised fine-tuning, which is what a client does with no defence."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from fedmeta.adapters.predictors import Rule, linear_head
from fedmeta.adapters.tuning import Episode, Fit, Tuning
from fedmeta.core.arrays import Indices
from fedmeta.learning.head import supervised_gradient


@dataclass
class Finetune(Tuning):
    name = "finetune"
    about = "takes supervised steps on the support set"
    fine_tunes = uses_head = True

    def begin(self, episode: Episode) -> tuple[Fit, Rule]:
        images, labels = episode.support.images, episode.support.labels
        fit = partial(episode.engine.fit, episode.learner, images, labels, rate=self.rate)
        return fit, linear_head


@dataclass
class Sgd(Tuning):
    name = "sgd"
    about = "takes a few plain gradient steps, as MAML's inner loop does"
    fine_tunes = uses_head = whole_support = True

    steps: int = 3
    rate: float = 0.1
    batch_size: int = 1000  # at most the support set

    def begin(self, episode: Episode) -> tuple[Fit, Rule]:
        def fit(batches: Indices) -> None:
            for batch in batches:
                weights, examples = episode.learner.weights, episode.support.some(np.unique(batch))
                weights -= self.rate * supervised_gradient(episode.engine, weights, examples)

        return fit, linear_head
