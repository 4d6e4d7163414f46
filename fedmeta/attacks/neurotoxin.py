"""Neurotoxin (Zhang and others, 2022)."""

from dataclasses import dataclass

import numpy as np

from fedmeta.attacks.bounded import Bounded, clipped
from fedmeta.attacks.turn import Turn
from fedmeta.core.arrays import Floats
from fedmeta.core.settings import setting


@dataclass
class Neurotoxin(Bounded):
    """The attacker's honest update stands in for the federation's last one."""

    name = "neurotoxin"
    about = "plants its backdoor in the weights that honest training moves least"

    masked: float = setting(0.05, "The share of the weights that it leaves alone.", (0, 0.99))

    def update(self, turn: Turn) -> Floats:
        order = np.argsort(-np.abs(turn.honest()), kind="stable")
        free = np.ones_like(turn.weights)
        free[order[: round(self.masked * len(free))]] = 0
        change = free * turn.poisoned(project=lambda change: free * change)
        return clipped(turn.boost * change, self.bound(turn))
