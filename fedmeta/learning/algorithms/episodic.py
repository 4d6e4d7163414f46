"""The base of algorithms that descend a loss on each episode's queries, given its support set."""

from abc import abstractmethod
from collections.abc import Iterator

import numpy as np

from fedmeta.arrays import Floats, Rng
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
            return self.gradient(local.engine, state.weights, *halves(local.sample(rng)))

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
    """The first half of each class's examples are the support set, and the rest the queries."""
    members = [np.flatnonzero(episode.labels == label) for label in np.unique(episode.labels)]
    support = np.concatenate([each[: len(each) // 2] for each in members])
    queries = np.concatenate([each[len(each) // 2 :] for each in members])
    return episode.some(support), episode.some(queries)
