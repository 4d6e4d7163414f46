"""Reptile for clients whose drawings and state stay on the device through a round.

The host draws each episode's numbers, from the streams that every engine uses. The device turns
them into images, and is still at work on one meta-batch while the host plans the next.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor

from fedmeta.core.arrays import Indices
from fedmeta.data.episodes import ROTATIONS, Episodes, mini_batches
from fedmeta.learning.accel.batched.learners import Learners, stacked
from fedmeta.learning.accel.batched.stack import inner_loops
from fedmeta.learning.state import MetaBatch, ReptileConfig, ReptileState
from fedmeta.models.conv4 import Conv4


class Resident:
    """One client's round. Its tensors are made on first use, which is on the device's thread."""

    def __init__(
        self, state: ReptileState, settings: ReptileConfig, episodes: Episodes, device: str
    ) -> None:
        self._state, self._settings = state, settings
        self._episodes, self._device = episodes, device
        self.pixels = np.concatenate(episodes.characters)
        self._starts = np.cumsum([0, *map(len, episodes.characters)]).tolist()

    @cached_property
    def drawings(self) -> Tensor:
        """(drawing, position, channel), as bytes."""
        count, rows, columns = self.pixels.shape[:3]
        return torch.from_numpy(self.pixels.reshape(count, rows * columns, -1)).to(self._device)

    @cached_property
    def weights(self) -> Tensor:
        return stacked([self._state.weights], self._device)[0]

    @cached_property
    def slots(self) -> Learners:
        slots = self._state.slots
        return Learners.of(slots, [self._settings.inner_rate] * len(slots), self._device)

    def plan(self, batch: MetaBatch) -> tuple[Indices, Indices]:
        """Return (drawing or rotation or label, episode, example) and (episode, step, batch)."""
        steps, size = self._settings.inner_steps, self._settings.batch_size
        drawings, about, batches = [], [], []
        for rng in batch.rngs:
            examples = 0
            for label, picks in enumerate(self._episodes.plan(rng)):
                for class_, chosen in picks:
                    character, rotation = divmod(class_, ROTATIONS)
                    drawings.append(chosen)
                    about.append((self._starts[character], rotation, label))
                    examples += len(chosen)
            batches.append(mini_batches(rng, examples, steps, size))
        support = np.repeat(about, [len(each) for each in drawings], axis=0).T
        support[0] += np.concatenate(drawings)
        return support.reshape(3, len(batches), -1), np.stack(batches)

    def write_back(self) -> None:
        """Bring the host's weights and moments up to date."""
        self._state.weights[:] = self.weights.numpy(force=True)
        moments = self.slots.moments.numpy(force=True)
        for slot, moment in zip(self._state.slots, moments, strict=True):
            slot.moment[:] = moment


@dataclass(frozen=True)
class PlannedBatch:
    client: Resident
    support: Indices  # these two as `Resident.plan` returns them
    batches: Indices
    beta: float
    write_back: bool


def train_meta_batches(
    model: Conv4, device: str, jobs: list[PlannedBatch], proceed: Callable[[], None]
) -> None:
    """Run the inner loops of several clients as one batch, and then each one's outer step."""
    sizes = [len(job.batches) for job in jobs]
    slots = [job.client.slots.lanes(0, size) for job, size in zip(jobs, sizes, strict=True)]
    for job, lanes in zip(jobs, slots, strict=True):
        lanes.weights.copy_(job.client.weights)
    learners = Learners.joined(slots)

    support = np.concatenate([job.support for job in jobs], axis=1)
    batches = np.concatenate([job.batches for job in jobs])
    images = assembled(model, [job.client.drawings for job in jobs], sizes, support, device)
    inner_loops(model, learners, images, support[2], batches, proceed)

    first = 0
    for job, lanes, size in zip(jobs, slots, sizes, strict=True):
        lanes.assign(learners.lanes(first, first := first + size))
        weights = job.client.weights
        weights += job.beta / size * (lanes.weights - weights).sum(0)
    for job in jobs:
        if job.write_back:
            job.client.write_back()


def assembled(
    model: Conv4, drawings: list[Tensor], sizes: list[int], support: Indices, device: str
) -> Tensor:
    """Gather and rotate (episode, example, *image_shape). Each client has so many episodes."""
    numbers, rotations = torch.from_numpy(support[:2].copy()).to(device)
    positions = _rotated_positions(model.image_size, device)[rotations]
    parts = zip(drawings, torch.split(numbers, sizes), torch.split(positions, sizes), strict=True)
    pixels = torch.cat([held[number[..., None], position] for held, number, position in parts])
    return pixels.reshape(*numbers.shape, *model.image_shape).float() / 255


@cache
def _rotated_positions(side: int, device: str) -> Tensor:
    """Return, for each rotation, where each of an image's pixels comes from."""
    positions = torch.arange(side * side, device=device).view(side, side)
    return torch.stack([positions.rot90(turns).flatten() for turns in range(ROTATIONS)])
