"""A user's `Attack`, checked."""

from abc import ABC, abstractmethod

import numpy as np

from fedmeta.attacks import base
from fedmeta.attacks.base import Turn
from fedmeta.core.arrays import Floats
from fedmeta.core.plugins import CUSTOM, Plugin


class Attack(ABC):
    """Decides what a hostile client sends. A new one is made for each turn."""

    @abstractmethod
    def update(self, turn: Turn) -> Floats:
        """Return the change to the weights that the server is sent."""


class CustomAttack(base.Attack):
    """It may plant a backdoor, so it is measured as an attack that does."""

    name = CUSTOM
    about = "is your own code"
    has_own_trigger = True

    def __init__(self, plugin: Plugin) -> None:
        self._plugin, self._attack = plugin, plugin.build(Attack)

    def update(self, turn: Turn) -> Floats:
        with self._plugin.blamed():
            change, shape = np.asarray(self._attack.update(turn), np.float32), turn.weights.shape
            if change.shape != shape:
                raise TypeError(f"`update` must return shape {shape}, not {change.shape}")
        return change
