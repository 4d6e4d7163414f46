"""Reptile with a matching loss, whose inner steps are Muon's.

Adam's first steps are little more than the gradient's sign. A long schedule of them leaves most of
the last layer's features at zero. Orthogonal steps keep them, and learn faster.
"""

from dataclasses import dataclass

from fedmeta.learning.algorithms.reptile_matching import ReptileMatching
from fedmeta.learning.optimizers import Muon, Optimizer

_MUON_RATE = 25  # times `inner_rate`. A step of 64 filters then has entries about as large as that.


@dataclass
class ReptileMuon(ReptileMatching):
    name = "reptile_muon"
    about = "is `reptile_matching` with Muon's inner steps in the place of Adam's"
    moments = Muon.moments

    def inner_optimizer(self, rate: float) -> Optimizer:
        return Muon(_MUON_RATE * rate)
