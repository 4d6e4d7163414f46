"""Reptile (Nichol, Achiam and Schulman, 2018), with a meta-batch's episodes in parallel."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, Self, TypeVar, runtime_checkable

import numpy as np

from fedmeta.arrays import Floats
from fedmeta.config.schema import ReptileConfig
from fedmeta.data.episodes import Episodes, Examples, mini_batches
from fedmeta.learning.engines.base import Engine, Learner, turns

if TYPE_CHECKING:
    from torch import Tensor

    from fedmeta.workers import Workers

Weights = TypeVar("Weights", Floats, "Tensor")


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


@dataclass(frozen=True)
class MetaBatch:
    rngs: list[np.random.Generator]  # each episode's: for its support set, then its mini-batches
    beta: float


@runtime_checkable
class ResidentEngine(Protocol):
    """An engine that keeps a client's data and state on its device for a whole round."""

    def meta_train(
        self,
        state: ReptileState,
        settings: ReptileConfig,
        episodes: Episodes,
        batches: Iterable[MetaBatch],
    ) -> Iterator[int]:
        """Train on each meta-batch and take its `outer_step`, yielding as `reptile` does."""


def outer_step(weights: Weights, adapted: Weights, beta: float) -> None:
    """theta <- theta + beta * mean_j(theta_j - theta), for theta_j trained on episode j."""
    weights += beta / len(adapted) * (adapted - weights).sum(0)


def decayed(first: float, last: float | None, index: int, count: int) -> float:
    """Return the `index`-th of `count` rates that go linearly from `first` to `last`."""
    return first if last is None else first + (last - first) * index / max(count - 1, 1)


def meta_batches(
    settings: ReptileConfig,
    episode_rng: Callable[[int], np.random.Generator],
    done: int = 0,
    final_outer_rate: float | None = None,
) -> Iterator[MetaBatch]:
    """Yield the meta-batches that are left after `done` episodes."""
    firsts = range(0, settings.episodes, settings.meta_batch)
    for first in range(done, settings.episodes, settings.meta_batch):
        episodes = range(first, min(first + settings.meta_batch, settings.episodes))
        beta = decayed(settings.outer_rate, final_outer_rate, firsts.index(first), len(firsts))
        yield MetaBatch([episode_rng(episode) for episode in episodes], beta)


def reptile(
    state: ReptileState,
    *,
    engine: Engine,
    workers: "Workers",
    settings: ReptileConfig,
    sample: Callable[[np.random.Generator], Examples],
    episode_rng: Callable[[int], np.random.Generator],
    final_outer_rate: float | None = None,
) -> Iterator[int]:
    """Meta-train `state` in place. Whenever it is up to date, yield the episodes that it gained."""
    batches = meta_batches(settings, episode_rng, state.episodes, final_outer_rate)
    if isinstance(engine, ResidentEngine) and isinstance(sample, Episodes):
        training = engine.meta_train(state, settings, sample, batches)
        # On a worker, where a stop can reach it.
        while gained := next(workers.map(lambda each: next(each, 0), [training])):
            yield gained
        return

    def inner_loop(slot: Learner, rng: np.random.Generator) -> Iterator[None]:
        support = sample(rng)
        rows = mini_batches(rng, len(support.labels), settings.inner_steps, settings.batch_size)
        slot.weights[:] = state.weights
        for turn, some in enumerate(turns(rows)):
            if turn:
                yield
            engine.fit(slot, support.images, support.labels, some, settings.inner_rate)

    for batch in batches:
        slots = state.slots[: len(batch.rngs)]
        workers.interleave(map(inner_loop, slots, batch.rngs))
        outer_step(state.weights, np.stack([slot.weights for slot in slots]), batch.beta)
        state.episodes += len(slots)
        yield len(slots)
