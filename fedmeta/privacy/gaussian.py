"""The analytic Gaussian mechanism of Balle and Wang."""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import Any

import numpy as np
import scipy  # its submodules load on first use

from fedmeta.privacy import checks, samplers
from fedmeta.privacy.additive import Additive, Shape
from fedmeta.privacy.rational import above, nearest
from fedmeta.privacy.values import Floats, exact_values, shaped

_ROOT_TAU = math.sqrt(math.tau)
_SAFETY = 1e-11  # of δ: more than the error of `_log_delta`


def _mills(x: Any) -> Any:
    """The normal tail over the normal density."""
    return scipy.special.erfcx(x / math.sqrt(2)) * _ROOT_TAU / 2


def _log_delta(epsilon: float, multiplier: Fraction) -> float:
    """Return the log of δ = Φ(-x) - e^ε Φ(-x - h), where h = 1/m and x = εm - h/2.

    As written, it overflows for a large ε and cancels for a small one. It equals φ(x) times the
    fall of Mills's ratio from x to x + h.
    """
    x, h = nearest(Fraction(epsilon) * multiplier - 1 / (2 * multiplier)), nearest(1 / multiplier)
    if abs(x) > 40:
        return -math.inf if x > 0 else 0.0
    log_density = -x * x / 2 - math.log(_ROOT_TAU)
    if h > 1:
        return log_density + math.log(_mills(x) - _mills(x + h)) if x > -30 else 0.0
    slope, _ = scipy.integrate.fixed_quad(lambda t: 1 - (x + t * h) * _mills(x + t * h), 0, 1, n=12)
    log_width = math.log(multiplier.denominator) - math.log(multiplier.numerator)
    return log_density + math.log(slope) + log_width


@lru_cache
def _multiplier(epsilon: float, delta: float) -> Fraction:
    """Return the least sigma/Δ that gives (ε, δ)-DP, erring upward."""

    def power(exponent: float) -> Fraction:  # it may be past the largest float
        return Fraction(2 ** (exponent % 1)) * Fraction(2) ** math.floor(exponent)

    low, high = -600.0, 1100.0
    for _ in range(64):
        middle = (low + high) / 2
        enough = _log_delta(epsilon, power(middle)) <= math.log(delta) - _SAFETY
        low, high = (low, middle) if enough else (middle, high)
    # For the last digit of ε, which a ledger reads as a decimal.
    return power(high) * (1 + Fraction(1, 2**48))


@dataclass(frozen=True, kw_only=True)
class Gaussian(Additive):
    """(ε, δ)-DP for a number or an array, with the least noise that gives it. Any ε will do.

    Example:
        >>> round(Gaussian(epsilon=1, delta=1e-5, sensitivity=1).sigma, 4)
        3.7306

    Args:
        epsilon: What one release spends.
        delta: Above 0, and well under one over the number of rows.
        sensitivity: The most that replacing a row moves the value. For an array, the L2 distance.
    """

    delta: float

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.settle(self, delta=checks.share("The Gaussian mechanism's delta", self.delta))

    @property
    def _sigma(self) -> Fraction:
        return _multiplier(self.epsilon, self.delta) * Fraction(self.sensitivity)

    @property
    def sigma(self) -> float:
        """The noise's standard deviation."""
        return above(self._sigma)

    @property
    def expected_loss(self) -> float:
        return self.sigma * (2 / _ROOT_TAU)

    @property
    def variance(self) -> float:
        return self.sigma * self.sigma

    def release(self, value: Any) -> Any:
        """Return a float or an array of them, with noise from the operating system."""
        values, shape = exact_values("value", value)
        return shaped(samplers.add_gaussian(values, self._sigma), shape)

    def _beyond(self, sizes: Floats) -> Floats:
        return np.asarray(scipy.special.ndtr(-sizes / self.sigma))

    def _density(self, sizes: Floats) -> Floats:
        return np.exp(-np.square(sizes / self.sigma) / 2) / self.sigma / _ROOT_TAU

    def _margin(self, miss: float) -> float:
        return -float(scipy.special.ndtri(miss / 2)) * self.sigma

    def _simulated_noise(self, rng: np.random.Generator, shape: Shape) -> Floats:
        return rng.normal(size=shape) * self.sigma
