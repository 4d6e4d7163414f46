"""Attacks that learn a trigger against the shared model, plant it, and boost the update.

They use only what a user's attack is given. The searches themselves are in `searches`.
"""

from abc import abstractmethod
from dataclasses import dataclass

from fedmeta.attacks.base import Attack, Turn
from fedmeta.attacks.boosted import boosted
from fedmeta.attacks.triggers.custom import Trigger
from fedmeta.core.arrays import Floats
from fedmeta.core.settings import positive, setting


@dataclass
class Learning(Attack):
    has_own_trigger = True
    steers_poisoning = False  # a cached model is used only with the trigger that it was given

    trigger_steps: int = setting(200, "The steps in which a trigger is learnt.", (1, 100_000))

    @abstractmethod
    def learn(self, turn: Turn) -> Trigger: ...

    def update(self, turn: Turn) -> Floats:
        from fedmeta.attacks.searches.aims import repeatable

        with repeatable(turn):
            trigger = self.learn(turn)
        return boosted(turn.poisoned(trigger=trigger), turn.boost)


@dataclass
class A3FL(Learning):
    name = "a3fl"
    about = "learns a patch that also works on a model which was trained to unlearn it"

    unlearnt: float = setting(0.01, "The weight of the unlearnt model's loss.", (0, 100))

    def learn(self, turn: Turn) -> Trigger:
        from fedmeta.attacks.searches.a3fl import learn_patch

        return learn_patch(turn, self.trigger_steps, self.unlearnt)


@dataclass
class BadPFL(Learning):
    name = "bad_pfl"
    about = "adds the target's natural features to an image, and noise that hides its own"

    epsilon: float = setting(4 / 255, "The most that each part changes a pixel by.", positive(1))

    def learn(self, turn: Turn) -> Trigger:
        from fedmeta.attacks.searches.bad_pfl import learn_generator

        return learn_generator(turn, self.trigger_steps, self.epsilon)
