"""The defence of Chen, Golubchik and Paolieri (2020), and its variants: noise, then training."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from fedmeta.adapters.finetune import Finetune
from fedmeta.adapters.metric import PrototypicalTuning
from fedmeta.adapters.predictors import Rule
from fedmeta.adapters.scratch import Shifted
from fedmeta.adapters.tuning import Episode, Fit, Tuning
from fedmeta.core.arrays import Floats, Indices, Rng
from fedmeta.core.settings import positive, setting
from fedmeta.data.episodes import mini_batches
from fedmeta.learning.engines.base import turns
from fedmeta.learning.losses import lengths, one_hot, softmax, through_normalisation
from fedmeta.learning.state import Learner
from fedmeta.models.base import Model


def with_noise(model: Model, weights: Floats, rng: Rng, keep: float) -> Floats:
    """Return delta * theta + (1 - delta) * a fresh initialisation, where delta is `keep`."""
    fresh = model.initialize(rng)
    return keep * weights + (1 - keep) * fresh if keep else fresh


@dataclass
class _Noisy(Tuning):
    keep: float = setting(0.3, "δ, the share of the shared weights that noise leaves.", (0, 1))

    def start(self, model: Model, weights: Floats, rng: Rng) -> Floats:
        return with_noise(model, weights, rng, self.keep)


@dataclass
class NoisyMatching(_Noisy):
    name = "noisy_matching"
    about = "is the paper's defence: noise on the weights, then matching with gates and scales"
    whole_support = True

    frozen_steps: int = setting(20, "The steps on the gates and scales alone.", (0, 10_000))
    scale: float = setting(10.0, "Where each class's scale starts.", positive(80))

    def begin(self, episode: Episode) -> tuple[Fit, Rule]:
        images, labels = episode.support.images, episode.support.labels
        head = GatedAttention(labels, episode.engine.model.features, self.scale)
        frozen = episode.engine.embed(episode.learner.weights, images, len(labels))
        batches = mini_batches(episode.rng, len(labels), self.frozen_steps, self.batch_size)
        for some in turns(batches):
            for batch in some:
                head.learn(frozen, batch, self.rate)
        fit = episode.fit_features(partial(head.learn, rate=self.rate), self.rate)
        return fit, lambda _, queries, support: head.probabilities(queries, support)


@dataclass
class NoisyPrototypical(_Noisy, PrototypicalTuning):
    name = "noisy_prototypical"
    about = "adds noise to the weights, then fine-tunes a prototypical network"


@dataclass
class NoisyFinetune(_Noisy, Finetune):
    name = "noisy_finetune"
    about = "adds noise to the weights, then takes supervised steps"
    fine_tunes = False


@dataclass
class NoisyShifted(Shifted, _Noisy):
    name = "noisy_shifted"
    about = "adds noise to the weights, relearns from shifted images and matches class means"


class GatedAttention:
    """The paper's head: softmax_i(beta_l * cos(alpha_l * f(query), f(support_i))).

    l is support_i's class. The gates alpha start open, and are clipped to [0, 1] after each step.
    """

    def __init__(self, labels: Indices, width: int, scale: float) -> None:
        self._labels, self._members = labels, one_hot(labels)
        ways = self._members.shape[1]
        self.gates = np.ones((ways, width), np.float32)  # alpha
        self.scales = np.full(ways, scale, np.float32)  # beta
        self._learners = [Learner(each, np.zeros_like(each)) for each in (self.gates, self.scales)]

    def probabilities(self, queries: Floats, support: Floats) -> Floats:
        """Return (queries, classes)."""
        return softmax(self.scales[self._labels] * self._cosines(queries, support)) @ self._members

    def gradients(self, support: Floats, batch: Indices) -> tuple[Floats, Floats, Floats]:
        """Differentiate the mean of -log P(y | x) by `support`, the gates and the scales.

        The queries are `support[batch]`. One attends to itself only if it is alone in its class.
        """
        labels, queries = self._labels, support[batch]
        cosines = self._cosines(queries, support)
        logits = self.scales[labels] * cosines
        accompanied = np.bincount(labels)[labels[batch]] > 1
        logits[accompanied, batch[accompanied]] = -np.inf
        correct = softmax(np.where(labels[batch, None] == labels, logits, -np.inf))
        by_logit = (softmax(logits) - correct) / len(batch)

        gated = self.gates[:, None] * queries  # (class, query, width)
        by_cosine = self._members.T[:, None] * (by_logit * self.scales[labels])
        by_gated = through_normalisation(gated, by_cosine @ (support / lengths(support)))
        by_unit = (by_cosine.transpose(0, 2, 1) @ (gated / lengths(gated))).sum(axis=0)
        by_support = through_normalisation(support, by_unit)
        np.add.at(by_support, batch, (by_gated * self.gates[:, None]).sum(axis=0))
        by_scales = (by_logit * cosines).sum(axis=0) @ self._members
        return by_support, (by_gated * queries).sum(axis=1), by_scales

    def learn(self, support: Floats, batch: Indices, rate: float) -> Floats:
        """Take an Adam step on the gates and scales, and return the gradient by `support`."""
        by_support, *gradients = self.gradients(support, batch)
        for learner, gradient in zip(self._learners, gradients, strict=True):
            learner.weights -= learner.adam_step(gradient, rate)
        np.clip(self.gates, 0, 1, out=self.gates)
        return by_support

    def _cosines(self, queries: Floats, support: Floats) -> Floats:
        gated = self.gates[:, None] * queries
        by_class = (gated / lengths(gated)) @ (support / lengths(support)).T
        cosines: Floats = by_class[self._labels, :, np.arange(len(support))].T
        return cosines
