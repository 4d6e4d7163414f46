"""Reptile with a matching loss, whose inner steps are orthogonal in the way of Muon's.

Adam's first step is only the gradient's sign. A long schedule of such single steps leaves most of
the last layer's features at zero. Orthogonal steps keep them, and learn faster.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from fedmeta.learning.algorithms.reptile_matching import ReptileMatching
from fedmeta.learning.optimizers import Optimizer, Slot, orthogonalised


class OrthogonalSGD(Optimizer):
    """Takes steps whose entries have a root mean square of about 1, as a sign's have."""

    def step(self, slots: Sequence[Slot], count: int, rate: float) -> None:
        for weight, gradient, _ in slots:
            if weight.ndim < 2:
                direction = gradient / (gradient.square().mean().sqrt() + 1e-12)
            else:
                matrix = gradient.flatten(1)
                direction = math.sqrt(max(matrix.shape)) * orthogonalised(matrix)
            weight.sub_(direction.reshape_as(weight), alpha=rate)


@dataclass
class ReptileMuon(ReptileMatching):
    name = "reptile_muon"
    about = "is `reptile_matching` with orthogonal inner steps in the place of Adam's"
    inner_optimizer = OrthogonalSGD
