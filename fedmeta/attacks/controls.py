"""The controls, in which nobody misbehaves."""

from fedmeta.attacks.base import Attack
from fedmeta.attacks.turn import Turn
from fedmeta.core.arrays import Floats


class HonestRounds(Attack):
    name = "honest"
    about = "is the control: the same rounds, in which nobody misbehaves"
    is_hostile = plants_backdoor = colludes = False

    def update(self, turn: Turn) -> Floats:
        return turn.honest()


class NoAttack(HonestRounds):
    name = "none"
    about = "ends the run after pre-training"
    has_rounds = False
