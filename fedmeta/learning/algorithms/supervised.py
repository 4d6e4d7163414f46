"""Plain supervised training, which with averaging is FedAvg (McMahan and others, 2017)."""

from collections.abc import Callable, Iterator

import numpy as np

from fedmeta.config.schema import ReptileConfig
from fedmeta.data.episodes import Examples, mini_batches
from fedmeta.learning.algorithms.reptile import MetaBatch, ReptileState, meta_batches
from fedmeta.learning.engines.base import Engine, turns
from fedmeta.workers import Workers


def supervised(
    state: ReptileState,
    *,
    engine: Engine,
    workers: Workers,
    settings: ReptileConfig,
    sample: Callable[[np.random.Generator], Examples],
    episode_rng: Callable[[int], np.random.Generator],
    final_outer_rate: float | None = None,
) -> Iterator[int]:
    """Take as many steps as Reptile would, but in one line, at `inner_rate` times beta."""
    learner = state.slots[0]

    def train(batch: MetaBatch) -> None:
        learner.weights[:], rate = state.weights, settings.inner_rate * batch.beta
        for rng in batch.rngs:
            drawn = sample(rng)
            rows = mini_batches(rng, len(drawn.labels), settings.inner_steps, settings.batch_size)
            for some in turns(rows):
                engine.fit(learner, drawn.images, drawn.labels, some, rate)
        state.weights[:] = learner.weights

    for batch in meta_batches(settings, episode_rng, state.episodes, final_outer_rate):
        next(workers.map(train, [batch]))
        state.episodes += len(batch.rngs)
        yield len(batch.rngs)
