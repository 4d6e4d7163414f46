"""Norm clipping, and clipping with noise (Sun et al., 2019)."""

from dataclasses import dataclass

import numpy as np

from fedmeta.server.aggregators.base import Decision, Defense, Updates
from fedmeta.server.aggregators.vectors import Doubles, combine, norms, ratio

NOISE = 0.005  # a deviation of 0.025 at a bound of 5


def clipped_mean(updates: Updates, weights: Doubles, bound: float | None, noise: float) -> Doubles:
    """Average the updates, each scaled down to `bound` at most, and add Gaussian noise.

    Args:
        bound: None for the median norm of all the updates, whatever their weights.
        noise: Each parameter's standard deviation, as a share of the bound.
    """
    lengths = norms(updates.changes)
    if bound is None:
        bound = float(np.median(lengths))
    scales = np.minimum(1, ratio(bound, lengths))
    mean = combine(scales * weights / weights.sum(), updates.changes)
    return mean + updates.rng.normal(0, noise * bound, mean.shape) if noise else mean


@dataclass(frozen=True)
class Clip(Defense):
    norm: float | None
    noise: float

    def aggregate(self, updates: Updates) -> Decision:
        examples = np.array(updates.examples, np.float64)
        return Decision(clipped_mean(updates, examples, self.norm, self.noise))
