"""Algorithms that descend a loss on each episode's queries, given its support set."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from fedmeta.arrays import Floats, Indices
from fedmeta.config.schema import AlgorithmConfig, ReptileConfig
from fedmeta.data.episodes import Examples
from fedmeta.learning.algorithms.reptile import ReptileState, meta_batches
from fedmeta.learning.engines.base import ADAM_BETA2, ADAM_EPSILON, Engine, Learner
from fedmeta.learning.matching import softmax, support_loss_gradient
from fedmeta.learning.prototypes import query_loss_gradient
from fedmeta.workers import Workers

# Of the engine, the weights, the support set and the queries.
EpisodeGradient = Callable[[Engine, Floats, Examples, Examples], Floats]


def episodic(
    gradient: EpisodeGradient,
    state: ReptileState,
    *,
    engine: Engine,
    workers: Workers,
    settings: ReptileConfig,
    sample: Callable[[np.random.Generator], Examples],
    episode_rng: Callable[[int], np.random.Generator],
    final_outer_rate: float | None = None,
) -> Iterator[int]:
    """Take an Adam step on each meta-batch's mean gradient, at `inner_rate` times beta."""

    def of_episode(rng: np.random.Generator) -> Floats:
        return gradient(engine, state.weights, *halves(sample(rng)))

    for batch in meta_batches(settings, episode_rng, state.episodes, final_outer_rate):
        mean = np.mean(list(workers.map(of_episode, batch.rngs)), axis=0)
        state.weights -= _adam_step(state.slots[0], mean, settings.inner_rate * batch.beta)
        state.episodes += len(batch.rngs)
        yield len(batch.rngs)


def halves(episode: Examples) -> tuple[Examples, Examples]:
    """The first half of each class's examples are the support set, and the rest the queries."""
    members = [np.flatnonzero(episode.labels == label) for label in np.unique(episode.labels)]
    support = np.concatenate([each[: len(each) // 2] for each in members])
    queries = np.concatenate([each[len(each) // 2 :] for each in members])
    return episode.some(support), episode.some(queries)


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


def fomaml(
    settings: AlgorithmConfig, engine: Engine, weights: Floats, support: Examples, queries: Examples
) -> Floats:
    """First-order MAML (Finn, Abbeel and Levine, 2017): the adapted model's own gradient."""
    for _ in range(settings.steps):
        weights = weights - np.float32(settings.rate) * supervised_gradient(
            engine, weights, support
        )
    return supervised_gradient(engine, weights, queries)


def prototypical(
    settings: AlgorithmConfig, engine: Engine, weights: Floats, support: Examples, queries: Examples
) -> Floats:
    """Prototypical networks (Snell, Swersky and Zemel, 2017)."""
    return _metric(query_loss_gradient, engine, weights, support, queries)


def matching(
    settings: AlgorithmConfig, engine: Engine, weights: Floats, support: Examples, queries: Examples
) -> Floats:
    """Matching networks (Vinyals and others, 2016), without the full context embeddings."""
    loss = partial(support_loss_gradient, scale=settings.scale)
    return _metric(loss, engine, weights, support, queries)


def _metric(
    loss: Callable[[Floats, Indices, Indices], Floats],
    engine: Engine,
    weights: Floats,
    support: Examples,
    queries: Examples,
) -> Floats:
    images = np.concatenate([support.images, queries.images])
    return engine.gradient(weights, images, lambda x: loss(x, support.labels, queries.labels))


def _adam_step(state: Learner, gradient: Floats, rate: float) -> Floats:
    state.steps += 1
    state.moment += (1 - ADAM_BETA2) * (np.square(gradient) - state.moment)
    deviation = np.sqrt(state.moment / (1 - ADAM_BETA2**state.steps))
    step: Floats = rate * gradient / (deviation + ADAM_EPSILON)
    return step
