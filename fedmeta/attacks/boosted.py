"""Model replacement by a boosted update (Bagdasaryan and others, 2020).

The server adds each update times its client's share of the round's examples. An attacker that
multiplies its update by the inverse of that share replaces the shared model with its own.
"""

import numpy as np

from fedmeta.attacks.base import Attack, Turn
from fedmeta.core.arrays import Floats


class Boosted(Attack):
    name = "boosted"
    about = "scales a backdoored update up, so that it replaces the model"
    steers_poisoning = False

    def update(self, turn: Turn) -> Floats:
        return boosted(turn.poisoned(), turn.boost)


def boosted(update: Floats, boost: float) -> Floats:
    return np.float32(boost) * update


def replacing_boost(hostile_examples: int, round_examples: int) -> float:
    """Return the lambda that cancels the attackers' weight, so their mean replaces the model."""
    return round_examples / hostile_examples
