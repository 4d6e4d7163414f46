"""Model replacement by a boosted update (Bagdasaryan and others, 2020).

The server adds each update times its client's share of the round's examples. An attacker that
multiplies its update by the inverse of that share replaces the shared model with its own.
"""

from fedmeta.attacks.base import Attack
from fedmeta.attacks.turn import Turn
from fedmeta.core.arrays import Floats


class Boosted(Attack):
    name = "boosted"
    about = "scales a backdoored update up, so that it replaces the model"
    steers_poisoning = False

    def update(self, turn: Turn) -> Floats:
        return turn.boost * turn.poisoned()
