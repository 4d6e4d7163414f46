"""What an attacker's search works with. An embedding has no labels, so it aims at directions."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from fedmeta.attacks.base import Turn
from fedmeta.core.errors import ConfigError
from fedmeta.learning.network import Network
from fedmeta.models.generator import seeded
from fedmeta.models.norms import fix_statistics

_BATCH = 32
_ORDINARY, _MOST_EMBEDDED = 64, 256  # images behind the statistics, and behind a class's direction


@dataclass(frozen=True)
class Aims:
    """A model under which no image affects another, and the images that it is to misread."""

    network: Network
    ordinary: Tensor  # of the attacker's own classes
    victims: Tensor  # of the backdoor classes
    goals: Tensor  # the number of each victim's target
    targets: list[Tensor]  # their images

    @classmethod
    def of(cls, turn: Turn) -> Self:
        goals = goals_of(turn)
        network, ordinary = turn.network(), some(torch.cat(turn.classes()), _ORDINARY)
        fix_statistics(network.requires_grad_(False).embedding, ordinary)
        numbers = torch.cat([torch.full((len(each),), n) for n, (each, _) in enumerate(goals)])
        targets = [some(target, _MOST_EMBEDDED) for _, target in goals]
        return cls(network, ordinary, torch.cat([each for each, _ in goals]), numbers, targets)

    def batch(self) -> tuple[Tensor, Tensor]:
        """Draw victims, each with the number of its target."""
        chosen = torch.randperm(len(self.victims))[:_BATCH]
        return self.victims[chosen], self.goals[chosen]

    @torch.no_grad()
    def directions(self, network: Network) -> Tensor:
        """Return each target's mean embedding, at unit length."""
        means = [units(network, images).mean(0) for images in self.targets]
        return functional.normalize(torch.stack(means))


@contextmanager
def repeatable(turn: Turn) -> Iterator[None]:
    """Let PyTorch train, with a result that depends on the turn alone."""
    with seeded(int(turn.rng.integers(2**62))), torch.enable_grad():
        torch.set_num_threads(1)  # its sums vary with the thread count
        yield


def goals_of(turn: Turn) -> list[tuple[Tensor, Tensor]]:
    if not (goals := turn.goals()):
        raise ConfigError("To plant a backdoor, the kit needs a [backdoor] table.")
    return goals


def units(network: Network, images: Tensor) -> Tensor:
    return functional.normalize(network.embed(images))


def distance(network: Network, images: Tensor, wanted: Tensor) -> Tensor:
    """Return the mean cosine distance of the images from the directions that are `wanted`."""
    return 1 - (units(network, images) * wanted).sum(1).mean()


def some(images: Tensor, most: int) -> Tensor:
    return images[torch.randperm(len(images))[:most]]
