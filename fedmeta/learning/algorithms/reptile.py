"""Reptile (Nichol, Achiam and Schulman, 2018)."""

from collections.abc import Iterator

import numpy as np

from fedmeta.arrays import Rng
from fedmeta.data.episodes import mini_batches
from fedmeta.learning.algorithms.base import LocalTraining, Trainer
from fedmeta.learning.engines.base import turns
from fedmeta.learning.state import Learner, MetaBatch, ReptileState


class Reptile(Trainer):
    name = "reptile"
    about = "trains on each episode, and moves toward the weights that this leads to"
    on_device = True

    def step(self, state: ReptileState, batch: MetaBatch, local: LocalTraining) -> None:
        """theta <- theta + beta * mean_j(theta_j - theta), for theta_j trained on episode j."""
        settings, slots = local.settings, state.slots[: len(batch.rngs)]

        def inner_loop(slot: Learner, rng: Rng) -> Iterator[None]:
            support = local.sample(rng)
            rows = mini_batches(rng, len(support.labels), settings.inner_steps, settings.batch_size)
            slot.weights[:] = state.weights
            for turn, some in enumerate(turns(rows)):
                if turn:
                    yield  # so that the episodes take turns on the cores
                local.engine.fit(slot, support.images, support.labels, some, settings.inner_rate)

        local.workers.interleave(map(inner_loop, slots, batch.rngs))
        adapted = np.stack([slot.weights for slot in slots])
        state.weights += batch.beta / len(adapted) * (adapted - state.weights).sum(0)
