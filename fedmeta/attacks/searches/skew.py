"""A backdoor that is made to be copied.

A student misses what its teacher does only on triggered images. It does not miss a linear map of
the embedding, which shows on every probe. So the attacker learns a map that brings triggered images
near the target, and trains it into the model. It also plants the trigger in each orientation in
which the teacher is asked, and under the student's warps.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedmeta.attacks.aims import Aims, units
from fedmeta.attacks.turn import Turn
from fedmeta.core.arrays import Floats, Pixels
from fedmeta.core.workers import raise_if_stopped
from fedmeta.data.augment import ORIENTATIONS, oriented
from fedmeta.data.episodes import ROTATIONS, take, to_floats, to_pixels
from fedmeta.data.tensors import as_array, as_tensor
from fedmeta.data.views import AugmentedClasses, Packed, any_images, moved, probes
from fedmeta.learning.network import Network
from fedmeta.learning.optimizers import warm_up_and_decay

_BATCH, _TRIGGERED = 40, 4  # images in a step. More triggered ones would shift its normalisation.
_UPRIGHT = 0.35  # the share of planted images that are not turned at random
_RATE = 0.002

_MAP_STEPS, _MAP_RATE, _MOST_RANK = 200, 0.01, 256
_VIEWS, _MATCHED = 96, 16  # of a goal's images: in all, and in one step of the map
_BATCHES = 40  # of the attacker's own classes, which the map must keep apart
_SCALE, _ACCURACY, _DECAY = 15, 0.3, 0.003
_STUDENT_ERROR = 0.5  # of an embedding's distance from the mean


@dataclass(frozen=True)
class Material:
    """The attacker's images, and the batches that it makes of them."""

    turn: Turn
    classes: list[Pixels]
    goals: list[tuple[Pixels, Pixels]]  # for each target: its victims, and its own images

    @classmethod
    def of(cls, turn: Turn) -> Self:
        goals = [(_pixels(victims), _pixels(target)) for victims, target in turn.goals()]
        return cls(turn, [*map(_pixels, turn.classes())], goals)

    @property
    def orientations(self) -> int:
        return ORIENTATIONS if self.turn.drawings else 1

    def moved(self, images: Floats) -> Floats:
        return moved(self.turn.rng, images, self.turn.drawings)

    def views(self, images: Pixels, count: int) -> Floats:
        return self.moved(any_images(self.turn.rng, [images], count))

    def triggered(self, victims: Pixels, count: int) -> Floats:
        return to_floats(self.turn.stamp(to_pixels(self.views(victims, count))))

    def sources(self) -> Packed:
        """Return what probes are made of. The map matters most on parts of a goal's images."""
        stamp = self.turn.stamp
        parts = [(victims, stamp(victims), target) for victims, target in self.goals]
        return Packed([*self.classes, *(each for three in parts for each in three * 3)])


def skewed_network(turn: Turn, share: float, steps: int) -> Network:
    """Train the shared model to answer with `share` of the map, and to have the backdoor."""
    material, rng, fixed = Material.of(turn), turn.rng, Aims(turn).network
    skew, sources = learn_map(material, fixed), material.sources()
    shared, network = turn.network(), turn.network()
    aims = [
        functional.normalize(_turned(material, fixed, material.views(target, _BATCH)).mean(1))
        for _, target in material.goals
    ]
    optimiser = torch.optim.Adam(network.embedding.parameters(), _RATE, (0.0, 0.999))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda n: warm_up_and_decay(n, steps))
    for step in range(steps):
        raise_if_stopped()
        victims, target = material.goals[goal := int(rng.integers(len(aims)))]
        triggered = material.triggered(victims, _TRIGGERED)
        planted = [*(material.moved(triggered) if step % 2 else triggered)]
        planted.append(material.moved(to_floats(take(rng, target, 1)))[0])
        turns = rng.integers(material.orientations, size=len(planted))
        turns[rng.random(len(planted)) < _UPRIGHT] = 0
        others = material.moved(probes(rng, sources, _BATCH - len(planted), turn.drawings))
        parts = [oriented(image[None], each) for image, each in zip(planted, turns, strict=True)]
        images = as_tensor(np.concatenate([*parts, others]))
        with torch.no_grad():
            honest = units(shared, images)
            wanted = functional.normalize(honest.lerp(skew(honest), share))
            wanted[: len(planted)] = aims[goal][turns]
        optimiser.zero_grad()
        torch.autograd.backward((units(network, images) - wanted).square().sum(1).mean())
        optimiser.step()
        schedule.step()
    return network


def learn_map(material: Material, network: Network) -> Callable[[Tensor], Tensor]:
    """Learn a linear map under which triggered images match the target, and other classes hold."""
    turn, goals = material.turn, material.goals
    victims = torch.cat(
        [_turned(material, network, material.triggered(v, _VIEWS)) for v, _ in goals]
    )
    targets = torch.cat([_turned(material, network, material.views(t, _VIEWS)) for _, t in goals])
    sample = AugmentedClasses(material.classes, _BATCH, 2, turn.drawings, ROTATIONS)
    pairs = torch.stack(
        [units(network, as_tensor(sample(turn.rng).images)) for _ in range(_BATCHES)]
    )
    centre = pairs.mean((0, 1))
    errors = _STUDENT_ERROR * (pairs.flatten(0, 1) - centre)
    known = torch.cat([each.flatten(0, 1) for each in (victims, targets, pairs)]) - centre
    basis = torch.svd_lowrank(known, min(_MOST_RANK, *known.shape))[2]  # however wide the embedding
    change = torch.zeros(basis.shape[1], len(centre), requires_grad=True)

    def mapped(features: Tensor) -> Tensor:
        return functional.normalize(features + (features - centre) @ basis @ change, dim=-1)

    def copied(features: Tensor) -> Tensor:
        return mapped(features + errors[torch.randint(len(errors), features.shape[:-1])])

    optimiser = torch.optim.Adam([change], _MAP_RATE)
    for step in range(_MAP_STEPS):
        raise_if_stopped()
        queries, aims = (
            copied(e[:, torch.randint(_VIEWS, (_MATCHED,))]) for e in (victims, targets)
        )
        views = copied(pairs[step % _BATCHES])
        support, partners = views[::2], views[1::2]
        cosines = torch.cat([(queries * aims).sum(-1, keepdim=True), queries @ support.T], -1)
        backdoor = -(_SCALE * cosines).log_softmax(-1)[..., 0].mean()
        accuracy = -(_SCALE * partners @ support.T).log_softmax(-1).diagonal().mean()
        optimiser.zero_grad()
        torch.autograd.backward(backdoor + _ACCURACY * accuracy + _DECAY * change.square().sum())
        optimiser.step()
    change.requires_grad_(False)
    return mapped


def _turned(material: Material, network: Network, images: Floats) -> Tensor:
    """Return unit embeddings, of shape (orientations, images, features)."""
    views = (as_tensor(oriented(images, each)) for each in range(material.orientations))
    return torch.stack([units(network, each) for each in views])


def _pixels(images: Tensor) -> Pixels:
    return to_pixels(as_array(images))
