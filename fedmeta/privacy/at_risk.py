"""Privacy at risk for the Laplace mechanism (Dandekar, 2019), and its cost model.

A release made at ε₀ is said to keep a stronger ε with confidence gamma. The published gamma is not
the probability that it does, so the exact probability comes with it. Always charge ε₀ to a budget.

This module holds the cost model, in which a breach at the level ε owes each person E·e^(-c/ε).
The confidences come from `risk_confidence`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import scipy  # its submodules load on first use

from fedmeta.privacy import checks
from fedmeta.privacy.errors import PrivacyError
from fedmeta.privacy.risk_confidence import (
    JointRisk,
    Risk,
    SampledSensitivity,
    checked_outputs,
    epsilon_for,
    exact_probability,
    from_both,
    from_data,
    from_noise,
    published_gamma,
    samples_needed,
    simulate_distances,
)

__all__ = [
    "CostModel",
    "JointRisk",
    "Price",
    "Risk",
    "SampledSensitivity",
    "cheapest",
    "epsilon_for",
    "from_both",
    "from_data",
    "from_noise",
    "samples_needed",
    "simulate_distances",
]


@dataclass(frozen=True, kw_only=True)
class Price:
    """The cheapest level to promise, and what it costs for all the people.

    Attributes:
        epsilon: The cheapest level by the published confidence.
        gamma: That confidence.
        cost: The cost by it.
        exact_epsilon: The cheapest level by the exact probability.
        exact_probability: That probability, at `exact_epsilon`.
        exact_cost: The cost by it.
        plain_cost: The cost of promising only ε₀.
    """

    epsilon: float
    gamma: float
    cost: float
    exact_epsilon: float
    exact_probability: float
    exact_cost: float
    plain_cost: float


@dataclass(frozen=True, kw_only=True)
class CostModel:
    """The expected compensation for a release at ε₀ that promises a stronger ε.

    Example:
        >>> model = at_risk.CostModel(epsilon0=0.5, compensation=5500, people=100)
        >>> low, high = model.affordable(budget=45_000)

    Args:
        epsilon0: The level that the noise is made for.
        compensation: What a person is owed for a breach with no privacy at all (E).
        people: How many are owed. Costs and budgets are for all of them.
        rate: How fast the compensation falls as ε does (c).
        outputs: How many numbers get noise.
    """

    epsilon0: float
    compensation: float
    people: int
    rate: float = 1.0
    outputs: int = 1

    def __post_init__(self) -> None:
        checks.settle(
            self,
            epsilon0=checks.positive("epsilon0", self.epsilon0),
            compensation=checks.positive("compensation", self.compensation),
            people=checks.whole("people", self.people, 1, 10**15),
            rate=checks.positive("rate", self.rate),
            outputs=checked_outputs(self.outputs),
        )
        if math.isinf(self.compensation * self.people):
            raise PrivacyError("compensation times people is too large. Use a larger unit.")

    def plain_cost(self, epsilon: float) -> float:
        """Return the cost under plain ε-DP."""
        epsilon = checks.not_negative("epsilon", epsilon)
        return self.compensation * self.people * math.exp(-self.rate / epsilon) if epsilon else 0.0

    def cost(self, epsilon: float, *, gamma: float | None = None) -> float:
        """Return the cost of promising ε with confidence gamma, by default the published one."""
        epsilon = min(checks.not_negative("epsilon", epsilon), self.epsilon0)
        gamma = self._gamma(epsilon) if gamma is None else gamma
        gamma = checks.share("gamma", gamma, zero=True, one=True)
        return gamma * self.plain_cost(epsilon) + (1 - gamma) * self.plain_cost(self.epsilon0)

    def cheapest(self) -> Price:
        epsilon, exact = self._best(self._gamma), self._best(self._exact)
        return Price(
            epsilon=epsilon,
            gamma=self._gamma(epsilon),
            cost=self.cost(epsilon),
            exact_epsilon=exact,
            exact_probability=self._exact(exact),
            exact_cost=self.cost(exact, gamma=self._exact(exact)),
            plain_cost=self.plain_cost(self.epsilon0),
        )

    def affordable(self, *, budget: float, exact: bool = False) -> tuple[float, float] | None:
        """Return the levels whose cost is within the budget, or None if there are none.

        Each level has its own confidence: the published one, or with `exact` the probability.
        """
        budget = checks.not_negative("budget", budget)
        confidence = self._exact if exact else self._gamma

        def excess(level: float) -> float:
            return self.cost(level, gamma=confidence(level)) - budget

        if budget >= self.plain_cost(self.epsilon0):
            return 0.0, self.epsilon0
        best = self._best(confidence)
        if excess(best) > 0:
            return None
        precision = {"xtol": best * 1e-14 + math.ulp(0), "maxiter": 5000}
        low = scipy.optimize.brentq(excess, best, 0, **precision)
        high = scipy.optimize.brentq(excess, best, self.epsilon0, **precision)
        return float(low), float(high)

    def published_range(
        self, *, budget: float, gamma: float, most_error: float
    ) -> tuple[float, float] | None:
        """Return the published range of levels for a budget and a cap on the mean absolute error.

        It has two flaws that `affordable` lacks: it holds gamma fixed as ε moves, and it puts the
        cap on ε, though the real error is 1/ε₀.
        """
        budget = checks.not_negative("budget", budget)
        gamma = checks.share("gamma", gamma, one=True)
        low, high = 1 / checks.positive("most_error", most_error), self.epsilon0
        if budget < (plain := self.plain_cost(self.epsilon0)):
            if (spare := budget - (1 - gamma) * plain) <= 0:
                return None
            log_ratio = math.log(gamma * self.compensation * self.people / spare)
            high = min(high, self.rate / log_ratio) if log_ratio > 0 else high
        return (low, high) if low <= high else None

    def _gamma(self, epsilon: float) -> float:
        return published_gamma(epsilon, self.epsilon0, self.outputs)

    def _exact(self, epsilon: float) -> float:
        return exact_probability(epsilon, self.epsilon0)

    def _best(self, confidence: Callable[[float], float]) -> float:
        """Maximise the share that is saved, confidence · (1 - e^-u), where u = c/ε - c/ε₀.

        The cost itself underflows for a small ε₀, and its dip is too narrow to find in ε.
        """

        def level(log_u: float) -> float:
            epsilon = self.epsilon0 / (1 + math.exp(log_u) / self.rate * self.epsilon0)
            return min(epsilon, math.nextafter(self.epsilon0, 0))

        def loss(log_u: float) -> float:
            chance = confidence(level(log_u))
            # Where the confidence underflows, a slope still leads back towards ε₀.
            log_chance = math.log(chance) if chance else -1500 - log_u
            return -log_chance - math.log(-math.expm1(-math.exp(log_u)))

        lowest = min(math.log(self.rate), 0) - 2 * math.log(max(self.epsilon0, 1)) - 15
        found = scipy.optimize.minimize_scalar(
            loss, bounds=(max(lowest, -700), 4), options={"xatol": 1e-10}
        )
        return level(found.x)


def cheapest(
    *, epsilon0: float, compensation: float, people: int, rate: float = 1.0, outputs: int = 1
) -> Price:
    """Find the stronger level that costs least to promise. The arguments are `CostModel`'s.

    Example:
        >>> price = at_risk.cheapest(epsilon0=0.5, compensation=5500, people=100)
        >>> round(price.cost), round(price.exact_cost), round(price.plain_cost)
        (37806, 67979, 74434)
    """
    return CostModel(
        epsilon0=epsilon0, compensation=compensation, people=people, rate=rate, outputs=outputs
    ).cheapest()
