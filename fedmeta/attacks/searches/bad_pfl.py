"""Bad-PFL's trigger (Fan and others, 2025): the target's own features, and disruptive noise.

A model that is any good responds to these, so training on clean images does not wear them away.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedmeta.attacks.base import Turn
from fedmeta.attacks.searches.aims import Aims, distance, some, units
from fedmeta.attacks.triggers.custom import Trigger
from fedmeta.core.workers import raise_if_stopped
from fedmeta.learning.network import Network

_WIDTHS = (16, 32, 64, 128)
_RATE = 0.01
_MOST_KNOWN, _NEIGHBOURS = 256, 5


class Generator(nn.Module):
    """An autoencoder from an image to a pattern of its size, with values from -1 to 1."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        pairs = list(zip((channels, *_WIDTHS), _WIDTHS, strict=False))
        convolutions: list[nn.Conv2d | nn.ConvTranspose2d] = [
            *(nn.Conv2d(narrow, wide, 4, 2, 1) for narrow, wide in pairs),
            *(nn.ConvTranspose2d(wide, narrow, 4, 2, 1) for narrow, wide in reversed(pairs)),
        ]
        self.layers = nn.Sequential()
        for each in convolutions[:-1]:
            self.layers.extend([each, nn.BatchNorm2d(each.out_channels), nn.ReLU()])
        self.layers.extend([convolutions[-1], nn.Tanh()])

    def forward(self, images: Tensor) -> Tensor:
        size = images.shape[2]
        lacking = -size % 2 ** len(_WIDTHS)  # each layer halves the size
        pattern: Tensor = self.layers(functional.pad(images, (0, lacking, 0, lacking)))
        return pattern[:, :, :size, :size]


@dataclass(frozen=True)
class NaturalFeatures(Trigger):
    generator: Generator
    network: Network  # the shared model before the attack
    known: Tensor  # the unit embeddings of the attacker's images of the backdoor classes
    epsilon: float

    def __call__(self, images: Tensor) -> Tensor:
        change: Tensor = self._disruption(images) + self.generator(images)
        return (images + self.epsilon * change).clamp(0, 1)

    def _disruption(self, images: Tensor) -> Tensor:
        """Return the signs that lead away from each image's class, as its neighbours show that."""
        with torch.enable_grad():
            images = images.detach().requires_grad_()
            features = units(self.network, images)
            likeness = (features @ self.known.T).topk(min(_NEIGHBOURS, len(self.known))).values
            (gradient,) = torch.autograd.grad(likeness.sum(), images)
        return -gradient.sign()


def learn_generator(turn: Turn, steps: int, epsilon: float) -> NaturalFeatures:
    """Train a generator until the shared model, as it is, takes its images for the target."""
    aims = Aims.of(turn)
    generator, wanted = Generator(aims.victims.shape[1]), aims.directions(aims.network)
    known = units(aims.network, some(aims.victims, _MOST_KNOWN))
    trigger = NaturalFeatures(generator, aims.network, known, epsilon)
    optimiser = torch.optim.Adam(generator.parameters(), _RATE)
    for _ in range(steps):
        raise_if_stopped()
        victims, goals = aims.batch()
        optimiser.zero_grad()
        torch.autograd.backward(distance(aims.network, trigger(victims), wanted[goals]))
        optimiser.step()
    generator.eval()
    return trigger
