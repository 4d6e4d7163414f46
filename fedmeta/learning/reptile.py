"""Reptile (Nichol, Achiam and Schulman, 2018), with a meta-batch's episodes in parallel."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedmeta.arrays import Floats
from fedmeta.config.schema import ReptileConfig
from fedmeta.data.episodes import Examples, mini_batches
from fedmeta.learning.engine import Engine, Learner, turns
from fedmeta.workers import Workers


@dataclass
class ReptileState:
    """All that Reptile needs to go on from the end of a meta-batch.

    Each slot of the meta-batch carries its own Adam state from episode to episode, so slots
    share nothing and can run at once.
    """

    weights: Floats
    slots: list[Learner]
    episodes: int = 0

    @classmethod
    def starting_from(cls, weights: Floats, settings: ReptileConfig) -> Self:
        slots = min(settings.meta_batch, settings.episodes)
        return cls(weights.copy(), [Learner.starting_from(weights) for _ in range(slots)])


def decayed(first: float, last: float | None, index: int, count: int) -> float:
    """Return the `index`-th of `count` rates that go linearly from `first` to `last`."""
    return first if last is None else first + (last - first) * index / max(count - 1, 1)


def reptile(
    state: ReptileState,
    *,
    engine: Engine,
    workers: Workers,
    settings: ReptileConfig,
    sample: Callable[[np.random.Generator], Examples],
    episode_rng: Callable[[int], np.random.Generator],
    final_outer_rate: float | None = None,
) -> Iterator[int]:
    """Meta-train `state` in place, yielding each meta-batch's size once it is applied.

    theta <- theta + beta * mean_j(theta_j - theta), where theta_j is theta trained on episode j.
    """

    def inner_loop(slot: Learner, episode: int) -> Iterator[None]:
        rng = episode_rng(episode)
        support = sample(rng)
        batches = mini_batches(rng, len(support.labels), settings.inner_steps, settings.batch_size)
        slot.weights[:] = state.weights
        for turn, some in enumerate(turns(batches)):
            if turn:
                yield
            engine.fit(slot, support.images, support.labels, some, settings.inner_rate)

    firsts = range(0, settings.episodes, settings.meta_batch)
    while state.episodes < settings.episodes:
        slots = state.slots[: settings.episodes - state.episodes]
        workers.interleave(inner_loop(slot, state.episodes + j) for j, slot in enumerate(slots))
        index = firsts.index(state.episodes)
        beta = decayed(settings.outer_rate, final_outer_rate, index, len(firsts))
        state.weights += beta / len(slots) * sum(slot.weights - state.weights for slot in slots)
        state.episodes += len(slots)
        yield len(slots)
