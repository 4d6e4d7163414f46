"""The ways to train on one episode's support set."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

from fedmeta.adapters import predictors
from fedmeta.adapters.predictors import Predictor, Rule
from fedmeta.arrays import Floats, Indices
from fedmeta.config.schema import FitConfig, GatedConfig, ScratchConfig
from fedmeta.data.augment import shifted
from fedmeta.data.episodes import Examples, mini_batches
from fedmeta.learning.algorithms.episodic import supervised_gradient
from fedmeta.learning.engines.base import Engine, Learner, turns
from fedmeta.learning.gated import GatedAttention
from fedmeta.learning.matching import matching_loss_gradient
from fedmeta.learning.prototypes import prototype_loss_gradient

Fit = Callable[[Indices], None]  # takes a step for each row of indices into the support set


@dataclass(frozen=True)
class Episode:
    engine: Engine
    learner: Learner
    support: Examples
    rng: np.random.Generator


@dataclass(frozen=True)
class Tuning:
    """`begin(episode, settings)` returns how to take steps, and how to score afterwards."""

    begin: Callable[..., tuple[Fit, Rule]]
    embeds_whole_support: bool = False  # at each step, and not just the batch

    def run(
        self, episode: Episode, settings: FitConfig, stops: Sequence[int]
    ) -> Iterator[Predictor]:
        """Yield a predictor after each of `stops` steps. Each lasts until the next is taken."""
        fit, rule = self.begin(episode, settings)
        count = len(episode.support.labels)
        batches = mini_batches(episode.rng, count, stops[-1], settings.batch_size)
        for start, stop in pairwise([0, *stops]):
            for some in turns(batches[start:stop]):
                fit(some)
            yield Predictor(episode.engine, episode.learner.weights, episode.support, rule)


def _supervised(episode: Episode, settings: FitConfig) -> tuple[Fit, Rule]:
    images, labels = episode.support.images, episode.support.labels
    fit = partial(episode.engine.fit, episode.learner, images, labels, rate=settings.rate)
    return fit, predictors.linear_head


def _sgd(episode: Episode, settings: FitConfig) -> tuple[Fit, Rule]:
    def fit(batches: Indices) -> None:
        for batch in batches:
            weights, examples = episode.learner.weights, episode.support.some(np.unique(batch))
            weights -= settings.rate * supervised_gradient(episode.engine, weights, examples)

    return fit, predictors.linear_head


def _shifted(episode: Episode, settings: ScratchConfig) -> tuple[Fit, Rule]:
    def fit(batches: Indices) -> None:
        chosen, in_order = batches.ravel(), np.arange(batches.size).reshape(batches.shape)
        moved = shifted(episode.rng, episode.support.images[chosen], settings.shift)
        labels = episode.support.labels[chosen]
        episode.engine.fit(episode.learner, moved, labels, in_order, settings.rate)

    return fit, predictors.cosine_to_class_means


def _matching(episode: Episode, settings: FitConfig) -> tuple[Fit, Rule]:
    gradient = partial(matching_loss_gradient, labels=episode.support.labels)
    return _on_features(episode, gradient, settings.rate), predictors.attention_to_support


def _prototypical(episode: Episode, settings: FitConfig) -> tuple[Fit, Rule]:
    gradient = partial(prototype_loss_gradient, labels=episode.support.labels)
    return _on_features(episode, gradient, settings.rate), predictors.distance_to_class_means


def _gated(episode: Episode, settings: GatedConfig) -> tuple[Fit, Rule]:
    images, labels = episode.support.images, episode.support.labels
    head = GatedAttention(labels, episode.engine.model.features, settings.scale)
    frozen = episode.engine.embed(episode.learner.weights, images, len(labels))
    batches = mini_batches(episode.rng, len(labels), settings.frozen_steps, settings.batch_size)
    for some in turns(batches):
        for batch in some:
            head.learn(frozen, batch, settings.rate)
    fit = _on_features(episode, partial(head.learn, rate=settings.rate), settings.rate)
    return fit, lambda _, queries, support: head.probabilities(queries, support)


def _on_features(episode: Episode, gradient: Callable[..., Floats], rate: float) -> Fit:
    def fit(batches: Indices) -> None:
        for batch in batches:
            of_batch = partial(gradient, batch=batch)
            episode.engine.fit_embedding(episode.learner, episode.support.images, of_batch, rate)

    return fit


SUPERVISED = Tuning(_supervised)
SGD = Tuning(_sgd, embeds_whole_support=True)
SHIFTED = Tuning(_shifted)
MATCHING = Tuning(_matching, embeds_whole_support=True)
PROTOTYPICAL = Tuning(_prototypical, embeds_whole_support=True)
GATED = Tuning(_gated, embeds_whole_support=True)
