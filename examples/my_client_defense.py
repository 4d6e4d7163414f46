"""fedmeta run defense=examples/my_client_defense.py:RandomMask +defense.share=0.5"""

import numpy as np
from numpy.typing import ArrayLike

from fedmeta.extend import ClientRound, Defense, SharedModel


class RandomMask(Defense):
    """In each round, clients change only a share of the weights, which the server draws."""

    def __init__(self, share: float = 0.5) -> None:
        self.share = share

    def broadcast(self, shared: SharedModel, memory: object) -> dict[str, ArrayLike]:
        return {"mask": shared.rng.random(len(shared.weights)) < self.share}

    def client_postprocess(self, change: ArrayLike, current: ClientRound) -> ArrayLike:
        return np.where(current.received["mask"], change, 0)
