"""The thesis's comparison of mechanisms, computed with no sampling.

A mean or a maximum of 100 rows lies in [-10, 10] and has a known prior. The thesis sets the
sensitivity to 10, which fits neither: the mean's is 0.2 and the maximum's is 20.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy  # its submodules load on first use

from fedmeta.privacy import checks
from fedmeta.privacy.additive import Additive
from fedmeta.privacy.geometric import Geometric, PreRounded
from fedmeta.privacy.laplace import Laplace
from fedmeta.privacy.staircase import Staircase
from fedmeta.privacy.values import Floats

__all__ = ["Losses", "compare", "count_losses", "no_data_loss"]

BOUND = 10
_POINTS, _CELL = 400, 0.02
_MOST_EPSILON = 10  # past it, the noise is narrower than the cells
_PRIORS: dict[str, Callable[[Floats], Floats]] = {
    "mean": lambda share: scipy.special.ndtri(share),
    "maximum": lambda share: 2 * BOUND * share ** (1 / 100) - BOUND,
}


@dataclass(frozen=True, kw_only=True)
class Losses:
    """Mean absolute errors over the sensitivity: as drawn, clipped to the bounds, and remapped."""

    raw: float
    clipped: float
    remapped: float


def prior(query: str) -> Floats:
    """Return equally likely true answers, rising: from N(0, 1), or from 20·Beta(100, 1) - 10."""
    quantile = _PRIORS[checks.one_of("query", query, _PRIORS)]
    return quantile((np.arange(_POINTS) + 0.5) / _POINTS)


def mechanisms(epsilon: float) -> dict[str, Additive | PreRounded]:
    return {
        "laplace": Laplace(epsilon=epsilon, sensitivity=BOUND),
        "staircase": Staircase(epsilon=epsilon, sensitivity=BOUND),
        "pre-rounded": PreRounded(epsilon=epsilon, sensitivity=BOUND, step=BOUND),
    }


def no_data_loss(query: str) -> float:
    """Return the loss of ignoring the data and answering the prior's median."""
    truths = prior(query)
    return float(np.abs(truths - np.median(truths)).mean() / BOUND)


def compare(query: str, *, epsilon: float) -> dict[str, Losses]:
    """Return the losses of "laplace", "staircase" and "pre-rounded" on "mean" or "maximum"."""
    if checks.positive("epsilon", epsilon) > _MOST_EPSILON:
        raise checks.refusal("epsilon", f"at most {_MOST_EPSILON} in this comparison", epsilon)
    truths = prior(query)
    return {name: _losses(each, truths) for name, each in mechanisms(epsilon).items()}


def count_losses(*, epsilon: float) -> dict[str, float]:
    """Return the mean absolute error of a count whose noisy value is rounded to an integer."""
    geometric = Geometric(epsilon=epsilon, sensitivity=1)
    root = math.exp(-geometric.epsilon / 2)
    laplace = root / -math.expm1(-geometric.epsilon)
    return {
        "laplace": laplace,
        "staircase": laplace * (1 - (1 - root) ** 2 / 2),
        "geometric": geometric.expected_loss,
    }


def _losses(mechanism: Additive | PreRounded, truths: Floats) -> Losses:
    # Past the bounds, each further stair is the last one scaled down, and tells nothing new. So
    # one stair on each side stands for all of them.
    if isinstance(mechanism, PreRounded):
        raw = float(mechanism.expected_loss_at(truths).mean())
        outputs = np.arange(-2, 3) * float(BOUND)
        channel = mechanism.noise.density(outputs - mechanism.rounded(truths)[:, None])
    else:
        raw = mechanism.expected_loss
        edges = np.linspace(-2 * BOUND, 2 * BOUND, round(4 * BOUND / _CELL) + 1)
        outputs = (edges[1:] + edges[:-1]) / 2
        channel = -np.diff(mechanism.tail(edges - truths[:, None]), axis=1)
    channel[:, np.abs(outputs) > BOUND] /= -math.expm1(-mechanism.epsilon)
    below = np.cumsum(channel, axis=0)
    posterior_medians = truths[np.argmax(below >= below[-1] / 2, axis=0)]

    def loss(guesses: Floats) -> float:
        return float((channel * np.abs(guesses - truths[:, None])).sum(axis=1).mean() / BOUND)

    clipped = loss(np.clip(outputs, -BOUND, BOUND))
    return Losses(raw=raw / BOUND, clipped=clipped, remapped=loss(posterior_medians))
