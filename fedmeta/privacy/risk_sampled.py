"""Privacy at risk when the sensitivity is sampled. This is random DP, which is weaker than DP."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fedmeta.privacy import checks
from fedmeta.privacy.errors import PrivacyError
from fedmeta.privacy.rational import decimal
from fedmeta.privacy.risk_confidence import checked_outputs, exact_probability, published_gamma
from fedmeta.privacy.values import Floats, Seed, column, floats


@dataclass(frozen=True, kw_only=True)
class SampledSensitivity:
    """A sensitivity that holds for most pairs of neighbours from a generator.

    Attributes:
        sensitivity: The sampled sensitivity. Laplace noise then has the scale sensitivity/ε.
        accuracy: How far the sample's distribution may be from the true one.
        tolerance: A lower bound on the probability that it is that near.
        gamma: The published confidence, which grows for nothing as `accuracy` is loosened.
        supported_gamma: The confidence that the Dvoretzky-Kiefer-Wolfowitz inequality supports.
        covering_sensitivity: A sensitivity that covers a fresh pair with the confidence asked for.
    """

    sensitivity: float
    accuracy: float
    tolerance: float
    gamma: float
    supported_gamma: float
    covering_sensitivity: float


@dataclass(frozen=True, kw_only=True)
class JointRisk:
    """A stronger level, over both the noise and the data.

    Attributes:
        gamma: The published lower bound on the confidence.
        exact_probability: The exact probability for a pair as far apart as the sampled
            sensitivity, times `supported_gamma`.
        eta: The true sensitivity over the sampled one.
        heuristic: Whether `eta` is the published guess, which depends on the query's units.
    """

    gamma: float
    exact_probability: float
    eta: float
    heuristic: bool


def samples_needed(*, accuracy: float, tolerance: float) -> int:
    """Return how many pairs put the sample within `accuracy`, with probability `tolerance`."""
    accuracy, tolerance = checks.share("accuracy", accuracy), checks.share("tolerance", tolerance)
    return math.ceil(decimal(math.log(2 / (1 - tolerance))) / (2 * decimal(accuracy) ** 2))


def simulate_distances(
    query: Callable[[Any], ArrayLike],
    generate: Callable[[np.random.Generator, int], ArrayLike],
    *,
    rows: int,
    pairs: int,
    seed: Seed,
) -> Floats:
    """Return the L1 distances between a query's answers on pairs of neighbouring data sets.

    `generate(rng, n)` returns n independent rows. It must be public: resampling the private data
    leaks through the sensitivity itself.
    """
    rows, rng = checks.whole("rows", rows, 1, 10**9), np.random.default_rng(seed)
    distances = np.empty(checks.whole("pairs", pairs, 1, 10**8))
    for pair in range(pairs):
        data = np.asarray(generate(rng, rows + 1))
        if data.shape[:1] != (rows + 1,):
            raise PrivacyError("generate(rng, n) must return n rows.")
        first, replaced = data[:rows].copy(), rng.integers(rows)
        second = first.copy()
        second[replaced] = data[rows]
        one, other = (floats("The query's answer", query(each)) for each in (first, second))
        distances[pair] = np.abs(one - other).sum()
    return distances


def from_data(distances: ArrayLike, *, confidence: float, accuracy: float) -> SampledSensitivity:
    """Take the sensitivity from sampled distances: the second case.

    Example:
        >>> distances = at_risk.simulate_distances(
        ...     np.mean, lambda rng, n: rng.random(n), rows=100, pairs=20_000, seed=0
        ... )
        >>> sampled = at_risk.from_data(distances, confidence=0.95, accuracy=0.01)

    Args:
        distances: From `simulate_distances`.
        confidence: The share of pairs to cover.
        accuracy: How far the sample's distribution may be from the true one.
    """
    ordered = np.sort(column("distances", distances))
    confidence = checks.share("confidence", confidence)
    accuracy, pairs = checks.share("accuracy", accuracy), len(ordered)
    rank, covering = (math.ceil(decimal(confidence) * n) for n in (pairs, pairs + 1))
    if ordered[0] < 0:
        raise PrivacyError("distances must not be negative.")
    if covering > pairs:
        needed = math.ceil(decimal(confidence) / (1 - decimal(confidence)))
        raise PrivacyError(f"A confidence of {confidence} needs at least {needed:,} distances.")
    if ordered[rank - 1] == 0:
        raise PrivacyError(
            "The sampled sensitivity is 0, which would add no noise. Raise the confidence, or use "
            "the true sensitivity."
        )
    tolerance = max(0.0, 1 - 2 * math.exp(-2 * accuracy**2 * pairs))
    return SampledSensitivity(
        sensitivity=float(ordered[rank - 1]),
        accuracy=accuracy,
        tolerance=tolerance,
        gamma=confidence * tolerance,
        supported_gamma=max(0.0, confidence - accuracy) * tolerance,
        covering_sensitivity=float(ordered[covering - 1]),
    )


def from_both(
    sampled: SampledSensitivity,
    *,
    epsilon: float,
    epsilon0: float,
    outputs: int = 1,
    sensitivity: float | None = None,
) -> JointRisk:
    """Weigh a stronger ε for noise made for ε₀ from a sampled sensitivity: the third case.

    Args:
        sampled: From `from_data`.
        epsilon: The stronger level.
        epsilon0: The level that the noise was made for.
        outputs: How many numbers get noise.
        sensitivity: The true sensitivity. Without it, the published heuristic stands in.
    """
    epsilon = checks.not_negative("epsilon", epsilon)
    epsilon0, outputs = checks.positive("epsilon0", epsilon0), checked_outputs(outputs)
    if sensitivity is None:
        eta = 1 + 2 * sampled.accuracy / sampled.sensitivity
    elif (eta := checks.positive("sensitivity", sensitivity) / sampled.sensitivity) < 1:
        wanted = f"at least the sampled one, {sampled.sensitivity}"
        raise checks.refusal("sensitivity", wanted, sensitivity)
    return JointRisk(
        gamma=published_gamma(epsilon, eta * epsilon0, outputs) * sampled.gamma,
        exact_probability=exact_probability(epsilon, epsilon0) * sampled.supported_gamma,
        eta=eta,
        heuristic=sensitivity is None,
    )
