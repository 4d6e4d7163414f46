"""A3FL's search (Zhang and others, 2023): a patch that survives being unlearnt."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils import parameters_to_vector

from fedmeta.attacks.base import Turn
from fedmeta.attacks.searches.aims import Aims, distance, units
from fedmeta.attacks.triggers.custom import Trigger
from fedmeta.core.workers import raise_if_stopped
from fedmeta.learning.network import Network
from fedmeta.models.norms import fix_statistics

_CORNER, _SIDE, _OF = 2, 5, 32  # the authors' patch, and the size of their images
_STEP = 0.01
_UNLEARN_EVERY, _UNLEARNING_STEPS = 20, 10


@dataclass(frozen=True)
class LearntPatch(Trigger):
    pattern: Tensor  # (channels, side, side)

    def __call__(self, images: Tensor) -> Tensor:
        start, stamped = _CORNER * images.shape[2] // _OF, images.clone()
        inside = slice(start, start + self.pattern.shape[1])
        stamped[:, :, inside, inside] = self.pattern
        return stamped


def learn_patch(turn: Turn, steps: int, unlearnt_weight: float) -> LearntPatch:
    """Take sign steps toward the target, under the shared model and under one that resists."""
    aims = Aims.of(turn)
    _, channels, size, _ = aims.victims.shape
    side = -(-_SIDE * size // _OF)
    patch = LearntPatch(torch.full((channels, side, side), 0.5, requires_grad=True))
    judges = [(1.0, aims.network, aims.directions(aims.network))]
    for step in range(steps):
        raise_if_stopped()
        if unlearnt_weight and step and step % _UNLEARN_EVERY == 0:
            resisting = _unlearnt(turn.network(), aims, LearntPatch(patch.pattern.detach()))
            weight = unlearnt_weight * _likeness(resisting, aims.network)
            judges[1:] = [(weight, resisting, aims.directions(resisting))]
        victims, goals = aims.batch()
        losses = [w * distance(each, patch(victims), wanted[goals]) for w, each, wanted in judges]
        (gradient,) = torch.autograd.grad(torch.stack(losses).sum(), patch.pattern)
        with torch.no_grad():
            patch.pattern.sub_(_STEP * gradient.sign()).clamp_(0, 1)
    return LearntPatch(patch.pattern.detach())


def _unlearnt(network: Network, aims: Aims, trigger: Trigger) -> Network:
    """Train `network` to read triggered images as the shared model reads them with no trigger."""
    fix_statistics(network.embedding, aims.ordinary)
    optimiser = torch.optim.SGD(network.trainable().values(), 0.01, 0.9, weight_decay=5e-4)
    for _ in range(_UNLEARNING_STEPS):
        victims, _ = aims.batch()
        optimiser.zero_grad()
        torch.autograd.backward(distance(network, trigger(victims), units(aims.network, victims)))
        optimiser.step()
    return network.requires_grad_(False)


def _likeness(first: Network, second: Network) -> float:
    one, other = (parameters_to_vector(each.embedding.parameters()) for each in (first, second))
    return float(functional.cosine_similarity(one, other, dim=0))
