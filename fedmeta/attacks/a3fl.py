"""A3FL (Zhang and others, 2023): a patch that survives being unlearnt."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from fedmeta.attacks.aims import Aims, TriggerSearch, distance, units
from fedmeta.attacks.triggers.base import Trigger
from fedmeta.attacks.turn import Turn
from fedmeta.core.arrays import Floats
from fedmeta.core.lazy import Tensor, functional, nn, torch
from fedmeta.core.settings import setting
from fedmeta.core.workers import raise_if_stopped

if TYPE_CHECKING:
    from fedmeta.learning.network import Network

_CORNER, _SIDE, _OF = 2, 5, 32  # the authors' patch, and the size of their images
_STEP = 0.01
_UNLEARN_EVERY, _UNLEARNING_STEPS = 20, 10


@dataclass
class A3FL(TriggerSearch):
    name = "a3fl"
    about = "learns a patch that also works on a model which was trained to unlearn it"

    unlearnt: float = setting(0.01, "The weight of the unlearnt model's loss.", (0, 100))

    def update(self, turn: Turn) -> Floats:
        return turn.boost * turn.poisoned(trigger=self.learn(turn))

    def learn(self, turn: Turn) -> "LearntPatch":
        """Take sign steps toward the target, under the shared model and under one that resists."""
        aims = Aims(turn)
        _, channels, size, _ = aims.victims.shape
        side = -(-_SIDE * size // _OF)
        patch = LearntPatch(aims.victims.new_full((channels, side, side), 0.5, requires_grad=True))
        judges = [(1.0, aims.network, aims.directions(aims.network))]
        for step in range(self.trigger_steps):
            raise_if_stopped()
            if self.unlearnt and step and step % _UNLEARN_EVERY == 0:
                resisting = unlearn(aims, LearntPatch(patch.pattern.detach()))
                weight = self.unlearnt * _likeness(resisting, aims.network)
                judges[1:] = [(weight, resisting, aims.directions(resisting))]
            victims, goals = aims.batch()
            losses = [w * distance(each, patch(victims), aim[goals]) for w, each, aim in judges]
            (gradient,) = torch.autograd.grad(torch.stack(losses).sum(), patch.pattern)
            with torch.no_grad():
                patch.pattern.sub_(_STEP * gradient.sign()).clamp_(0, 1)
        return LearntPatch(patch.pattern.detach())


@dataclass(frozen=True)
class LearntPatch(Trigger):
    pattern: Tensor  # (channels, side, side)

    def __call__(self, images: Tensor) -> Tensor:
        start, stamped = _CORNER * images.shape[2] // _OF, images.clone()
        inside = slice(start, start + self.pattern.shape[1])
        stamped[:, :, inside, inside] = self.pattern
        return stamped


def unlearn(aims: Aims, trigger: Trigger) -> "Network":
    """Return a copy of the shared model that reads triggered images as if they had no trigger."""
    network = aims.shared_model()
    optimizer = torch.optim.SGD(network.trainable().values(), 0.01, 0.9, weight_decay=5e-4)
    for _ in range(_UNLEARNING_STEPS):
        victims, _ = aims.batch()
        optimizer.zero_grad()
        torch.autograd.backward(distance(network, trigger(victims), units(aims.network, victims)))
        optimizer.step()
    return network.requires_grad_(False)


def _likeness(first: "Network", second: "Network") -> float:
    one, other = (nn.utils.parameters_to_vector(e.embedding.parameters()) for e in (first, second))
    return float(functional.cosine_similarity(one, other, dim=0))
