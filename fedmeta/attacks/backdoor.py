"""The backdoor: poisoned episodes, and the boost that carries them through the average."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from fedmeta.arrays import Floats, Pixels
from fedmeta.attacks.triggers import Trigger
from fedmeta.data.episodes import Examples, sample_classes, take
from fedmeta.data.split import Characters, Split

ATTACKS = ("boosted", "none")

# The attacker chooses its own episodes, whatever the shots that honest clients train with.
SHOTS = 10
TRIGGERED = 4


@dataclass(frozen=True)
class PoisonedEpisodes:
    """Episodes whose target class is part target drawings and part triggered backdoor ones."""

    own: Characters
    target: Pixels
    backdoor: Characters
    trigger: Trigger
    ways: int

    @classmethod
    def of_attacker(cls, split: Split, attacker: int, trigger: Trigger, ways: int) -> Self:
        backdoor = [character.attacker for character in split.backdoor]
        return cls(split.clients[attacker].own, split.target.attacker, backdoor, trigger, ways)

    @cached_property
    def triggered(self) -> Pixels:
        return self.trigger(np.concatenate(self.backdoor))

    def __call__(self, rng: np.random.Generator) -> Examples:
        poisoned = [take(rng, self.target, SHOTS - TRIGGERED), take(rng, self.triggered, TRIGGERED)]
        classes = sample_classes(rng, [*self.own, *self.backdoor], self.ways - 1, SHOTS)
        classes.insert(rng.integers(self.ways), np.concatenate(poisoned))
        return Examples.of_classes(classes)


def replacing_boost(own_examples: int, round_examples: int) -> float:
    """Return the lambda that cancels the attacker's weight, so its model replaces the global."""
    return round_examples / own_examples


def boosted(update: Floats, boost: float) -> Floats:
    return np.float32(boost) * update
