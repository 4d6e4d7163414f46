"""The staircase mechanism of Geng and Viswanath."""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any, Literal

import numpy as np
import scipy  # its submodules load on first use

from fedmeta.privacy import checks, integer_samplers
from fedmeta.privacy.additive import Additive, Shape
from fedmeta.privacy.rational import cell, nearest, strictest
from fedmeta.privacy.values import Floats, exact_value

_CELLS = 2**64  # in one stair: finer than a float of the sensitivity's size


@dataclass(frozen=True, kw_only=True)
class Staircase(Additive):
    """ε-DP for one number, with the least loss that noise independent of the value can have.

    The density falls by e^-ε once in each stair of width Δ, after the share `gamma` of it. A
    release rounds the value to a multiple of Δ/2^64 and draws integer noise, sampling no float.

    Example:
        >>> mechanism = Staircase(epsilon=5, sensitivity=1)
        >>> noisy = mechanism.release(0.73)
        >>> round(mechanism.expected_loss, 3)  # Laplace's is 0.2
        0.083

    Args:
        epsilon: What one release spends.
        sensitivity: The most that replacing a row moves the value.
        shape: gamma, or the loss whose best gamma is wanted: "absolute" or "squared".
    """

    shape: float | Literal["absolute", "squared"] = "absolute"

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.shape, str):
            checks.one_of("shape", self.shape, ["absolute", "squared"])
        else:
            checks.settle(self, shape=checks.share("shape", self.shape))

    @cached_property
    def _log_odds(self) -> float:
        """The logit of gamma. It stays accurate when a large ε makes gamma underflow."""
        epsilon = self.epsilon
        if not isinstance(self.shape, str):
            return float(scipy.special.logit(self.shape))
        if self.shape == "absolute":
            return -epsilon / 2
        if epsilon < 1e-9:
            return 0.0
        log_root = (math.log1p(math.expm1(-epsilon) / 2) - epsilon) / 3
        return log_root + math.log(math.expm1(-epsilon - log_root) / math.expm1(log_root))

    @property
    def gamma(self) -> float:
        """The share of each stair that comes before the drop."""
        return float(scipy.special.expit(self._log_odds))

    @property
    def _outer(self) -> float:
        """The probability that the noise lies after its stair's drop."""
        return float(scipy.special.expit(-self._log_odds - self.epsilon))

    @property
    def _stairs(self) -> float:
        """The mean number of whole stairs in the noise."""
        return math.exp(-self.epsilon) / -math.expm1(-self.epsilon)

    @property
    def expected_loss(self) -> float:
        return self.sensitivity * (self._stairs + (self.gamma + self._outer) / 2)

    @property
    def variance(self) -> float:
        stairs, gamma, outer = self._stairs, self.gamma, self._outer
        square = stairs * (1 + 2 * stairs + gamma + outer) + (gamma**2 + outer * (1 + gamma)) / 3
        return square * self.sensitivity * self.sensitivity

    def release(self, value: float) -> float:
        """Return a float, with noise from the operating system. It takes no array."""
        step = Fraction(self.sensitivity) / _CELLS
        index = cell(exact_value("Staircase", value), step)
        inner = max(1, round(self.gamma * _CELLS))
        noise = integer_samplers.staircase(strictest(self.epsilon), _CELLS, inner)
        return nearest((index + noise) * step)

    def _beyond(self, sizes: Floats) -> Floats:
        rest, stairs = np.modf(sizes / self.sensitivity)
        gamma, outer = self.gamma, self._outer
        before = 1 - (1 - outer) * np.where(rest > 0, rest / gamma, 0)
        later = np.where(rest <= gamma, before, outer * (1 - rest) / (1 - gamma))
        within = math.exp(-self.epsilon) - math.expm1(-self.epsilon) * later
        return np.asarray(np.exp(-self.epsilon * stairs) * within / 2)

    def _density(self, sizes: Floats) -> Floats:
        rest, stairs = np.modf(sizes / self.sensitivity)
        drops = stairs + ((rest >= self.gamma) & (rest > 0))
        log_width = np.logaddexp(self._log_odds, -self.epsilon) - np.logaddexp(self._log_odds, 0)
        height = np.exp(-self.epsilon * drops - log_width) * -math.expm1(-self.epsilon)
        return np.asarray(height / 2 / self.sensitivity)

    def _margin(self, miss: float) -> float:
        stairs, rest = divmod(-math.log(miss), self.epsilon)
        earlier = math.expm1(-rest) / math.expm1(-self.epsilon)
        return float(self.sensitivity * (stairs + self._offset(earlier)))

    def _offset(self, quantile: Any) -> Any:
        """Return a quantile of the noise's place within its stair."""
        return np.interp(quantile, [0, 1 - self._outer, 1], [0, self.gamma, 1])

    def _simulated_noise(self, rng: np.random.Generator, shape: Shape) -> Floats:
        stairs = np.floor(rng.exponential(size=shape) / self.epsilon)
        sizes = (stairs + self._offset(rng.random(shape))) * float(self.sensitivity)
        return np.asarray(rng.choice([-1, 1], shape) * sizes)
