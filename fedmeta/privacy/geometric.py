"""The geometric mechanism on a lattice, and pre-rounding, which puts any number on one."""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fedmeta.privacy import checks, samplers
from fedmeta.privacy.additive import Additive, Calibrated, Shape
from fedmeta.privacy.errors import PrivacyError
from fedmeta.privacy.rational import Exact, cell, intended, nearest, strictest
from fedmeta.privacy.values import Floats, Seed, exact_value, exact_values, floats, shaped


def _multiple(number: Exact, step: Fraction) -> int | None:
    """Return number/step if it is whole but for a float's rounding, as 0.1 + 0.2 is over 0.1."""
    whole = cell(number, step)
    slack = min(Fraction(abs(whole), 2**50), Fraction(1, 8))
    return whole if abs(Fraction(number) / step - whole) <= slack else None


def _index(value: Exact, step: Fraction, entries: int) -> int | None:
    """Return value/step if it is whole but for the errors of a long sum, or of a difference."""
    whole = cell(value, step)
    # Summed over every entry of two neighbours, the slack stays under one cell.
    slack = min(Fraction(abs(whole) + 2**12, 2**36), Fraction(1, 8 * entries))
    return whole if abs(Fraction(value) / step - whole) <= slack else None


def _point(index: int, step: Fraction) -> int | float:
    return index * step.numerator if step.denominator == 1 else nearest(index * step)


@dataclass(frozen=True, kw_only=True)
class Geometric(Additive):
    """ε-DP for counts and other multiples of a step, by discrete Laplace noise.

    Example:
        >>> noisy_count = Geometric(epsilon=1, sensitivity=1).release(42)
        >>> noisy_price = Geometric(epsilon=1, sensitivity=20, step=0.01).release(103.99)

    Args:
        epsilon: What one release spends.
        sensitivity: The most that replacing a row moves the value, a multiple of the step. For an
            array, the L1 distance.
        step: The public spacing of the lattice that values and results lie on.
    """

    step: float = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.settle(self, step=checks.positive("step", self.step))
        if not self._cells:
            raise PrivacyError(
                f"sensitivity must be a multiple of step, and {self.sensitivity} is not one of "
                f"{self.step}. Give another step, or use PreRounded."
            )

    @cached_property
    def _cells(self) -> int:
        return _multiple(self.sensitivity, intended(self.step)) or 0

    @property
    def _rate(self) -> float:
        """The fall in log-probability from one point to the next."""
        return max(nearest(Fraction(self.epsilon) / self._cells), math.ulp(0))

    @property
    def expected_loss(self) -> float:
        return self.step * (2 * math.exp(-self._rate)) / -math.expm1(-2 * self._rate)

    @property
    def variance(self) -> float:
        root = self.step * math.exp(-self._rate / 2) / math.expm1(-self._rate)
        return 2 * root * root

    def release(self, value: Any) -> Any:
        """Return a point of the lattice, or an array of them: integers if the step is whole."""
        (values, shape), step = exact_values("value", value), intended(self.step)
        indices = [j for each in values if (j := _index(each, step, len(values))) is not None]
        if len(indices) < len(values):
            raise PrivacyError(
                f"value must be a multiple of the step, {self.step:g}, or its remainder would be "
                "published exactly. If it is a sum, add the rows as whole numbers of steps. "
                "Otherwise use PreRounded, Laplace or Staircase."
            )
        noisy = samplers.add_geometric(indices, self._cells / strictest(self.epsilon))
        return shaped([_point(each, step) for each in noisy], shape)

    def _steps(self, sizes: Floats) -> Floats:
        steps = sizes / self.step
        return np.where(np.isclose(steps, np.rint(steps), 1e-14, 0), np.rint(steps), steps)

    def _tail(self, sizes: Floats) -> Floats:
        # The point at a negative size is not above it, so symmetry is about half a step.
        return super()._tail(np.floor(self._steps(sizes)) + 0.5)

    def _beyond(self, sizes: Floats) -> Floats:
        return np.exp(-self._rate * (sizes + 0.5)) / (1 + math.exp(-self._rate))

    def _density(self, sizes: Floats) -> Floats:
        steps = self._steps(sizes)
        return np.where(steps % 1 == 0, np.exp(-self._rate * steps) * math.tanh(self._rate / 2), 0)

    def _margin(self, miss: float) -> float:
        steps = -math.log(miss * (1 + math.exp(-self._rate)) / 2) / self._rate
        return self.step * max(float(np.ceil(steps)) - 1, 0)

    def _simulated_noise(self, rng: np.random.Generator, shape: Shape) -> Floats:
        up, down = (np.floor(rng.exponential(size=shape) / self._rate) for _ in range(2))
        return np.asarray((up - down) * self.step)


@dataclass(frozen=True, kw_only=True)
class PreRounded(Calibrated):
    """ε-DP for any one number: round it to a public lattice, then add geometric noise.

    The rounding error stays however many answers are pooled.

    Example:
        >>> noisy = PreRounded(epsilon=3, sensitivity=10, step=10).release(9.7)

    Args:
        epsilon: What one release spends.
        sensitivity: The most that replacing a row moves the value, before rounding.
        step: The lattice's spacing. It must not depend on the data.
    """

    step: float

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.settle(self, step=checks.positive("step", self.step))

    @property
    def cells(self) -> int:
        """The sensitivity of the rounded value, in steps."""
        step = intended(self.step)
        return _multiple(self.sensitivity, step) or math.ceil(Fraction(self.sensitivity) / step)

    @cached_property
    def _width(self) -> Fraction:
        """The step, widened by any last bit that `cells` steps lack to span the sensitivity."""
        reach = max(Fraction(self.sensitivity), intended(self.sensitivity))
        return max(intended(self.step), reach / self.cells)

    @cached_property
    def _shift(self) -> Fraction:
        """An offset that rounds ties such as 0.35 by 0.1 up. All get it, so no distance grows."""
        exact = self._width == Fraction(self.step) == intended(self.step)
        return Fraction(0) if exact else self._width / 2**26

    def _cell(self, value: Exact) -> int:
        return cell(Fraction(value) + self._shift, self._width)

    @property
    def noise(self) -> Geometric:
        """The mechanism that the rounded value goes through."""
        reach = nearest(self.cells * intended(self.step))
        return Geometric(epsilon=self.epsilon, sensitivity=reach, step=self.step)

    def release(self, value: float) -> float:
        """Return a point of the lattice, with noise from the operating system."""
        index = self._cell(exact_value("PreRounded", value))
        (noisy,) = samplers.add_geometric([index], self.cells / strictest(self.epsilon))
        return _point(noisy, intended(self.step))

    def rounded(self, value: ArrayLike) -> Any:
        """Return the lattice point of each value, with no noise."""
        values, step = floats("value", value), intended(self.step)
        distinct, inverse = np.unique(values, return_inverse=True)
        points = [nearest(self._cell(each) * step) for each in distinct.tolist()]
        return np.array(points)[inverse].reshape(values.shape)[()]

    def expected_loss_at(self, value: ArrayLike) -> Any:
        """Return the mean absolute error for each true value, with the rounding's."""
        error = np.abs(self.rounded(value) - floats("value", value))
        # Noise to either side is as likely, so the rounding error counts only when there is none.
        return self.noise.expected_loss + self.noise.density(0) * error

    def simulate(self, value: ArrayLike, size: Shape | None = None, *, seed: Seed) -> Floats:
        """Draw many independent releases from a seed, for simulation only."""
        return self.noise.simulate(self.rounded(value), size, seed=seed)
