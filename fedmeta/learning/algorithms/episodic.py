"""The base of algorithms that descend a loss on each episode's queries, given its support set."""

from abc import abstractmethod
from collections.abc import Iterator

import numpy as np

from fedmeta.core.arrays import Floats, Rng
from fedmeta.data.episodes import Examples
from fedmeta.data.settings import DataSettings
from fedmeta.learning.algorithms.base import LocalTraining, Trainer
from fedmeta.learning.engines.base import Engine
from fedmeta.learning.state import MetaBatch, ReptileState


class Episodic(Trainer):
    @abstractmethod
    def gradient(
        self, engine: Engine, weights: Floats, support: Examples, queries: Examples
    ) -> Floats:
        """Differentiate one episode's loss by the weights."""

    def step(self, state: ReptileState, batch: MetaBatch, local: LocalTraining) -> None:
        """Take an Adam step on the episodes' mean gradient, at `inner_rate` times beta."""

        def of_episode(rng: Rng) -> Floats:
            support, queries = halves(local.sample(rng))
            if not len(queries.labels):
                return np.zeros_like(state.weights)
            return self.gradient(local.engine, state.weights, support, queries)

        mean = np.mean(list(local.workers.map(of_episode, batch.rngs)), axis=0)
        state.weights -= state.slots[0].adam_step(mean, local.settings.inner_rate * batch.beta)

    def episodes_in_memory(self) -> int:
        return 1

    @classmethod
    def problems(cls, shots: int, data: DataSettings, generated: bool) -> Iterator[str]:
        if shots < 2:
            yield (
                f"algorithm={cls.name} divides an episode into support and queries, so it needs "
                "task.shots of 2 or more. To measure with one shot, set eval.shots=1."
            )


def halves(episode: Examples) -> tuple[Examples, Examples]:
    """The first half of each class's examples are the support set, and the rest the queries.

    A small class repeats its images. They are then repeated within each half, and never across.
    A class of one image has no queries.
    """
    support, queries = [], []
    for label in np.unique(episode.labels):
        members = np.flatnonzero(episode.labels == label)
        different = np.array([*{episode.images[each].tobytes(): each for each in members}.values()])
        shown, asked = np.split(different, [max(len(different) // 2, 1)])
        support.append(np.resize(shown, len(members) // 2))
        queries.append(np.resize(asked, len(members) - len(members) // 2) if len(asked) else asked)
    return episode.some(np.concatenate(support)), episode.some(np.concatenate(queries))
