"""A user's `Attack`, checked."""

import numpy as np

from fedmeta.arrays import Floats
from fedmeta.attacks.base import Attack, Turn
from fedmeta.plugins import CUSTOM, Plugin


class CustomAttack(Attack):
    """It may plant a backdoor, so it is measured as an attack that does."""

    name = CUSTOM

    def __init__(self, plugin: Plugin) -> None:
        self._plugin, self._attack = plugin, plugin.build(Attack)

    def update(self, turn: Turn) -> Floats:
        with self._plugin.blamed():
            change, shape = np.asarray(self._attack.update(turn), np.float32), turn.weights.shape
            if change.shape != shape:
                raise TypeError(f"`update` must return shape {shape}, not {change.shape}")
        return change
