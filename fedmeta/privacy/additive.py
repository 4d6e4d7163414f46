"""The base classes of the mechanisms that add symmetric noise."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from fedmeta.privacy import checks
from fedmeta.privacy.values import Floats, Seed, floats

Shape = int | tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Calibrated:
    """A mechanism whose noise is set by ε and a sensitivity."""

    epsilon: float
    sensitivity: float

    hardened: ClassVar[bool] = True
    """Whether releases are safe from attacks on floating-point rounding."""

    def __post_init__(self) -> None:
        checks.settle(
            self,
            epsilon=checks.positive("epsilon", self.epsilon),
            sensitivity=checks.sensitivity(self.sensitivity),
        )


@dataclass(frozen=True, kw_only=True)
class Additive(Calibrated, ABC):
    """A mechanism that adds symmetric noise, which does not depend on the value."""

    @abstractmethod
    def release(self, value: Any) -> Any:
        """Return the value with noise from the operating system. Each call spends ε."""

    @property
    @abstractmethod
    def expected_loss(self) -> float:
        """The noise's mean absolute size."""

    @property
    @abstractmethod
    def variance(self) -> float:
        """The noise's mean square."""

    def density(self, noise: ArrayLike) -> Any:
        """Return the noise's density at each point, or its probability if it is discrete."""
        with np.errstate(all="ignore"):
            return self._density(np.abs(floats("noise", noise)))[()]

    def tail(self, size: ArrayLike) -> Any:
        """Return the probability that the noise is above each number."""
        sizes = floats("size", size)
        with np.errstate(all="ignore"):
            return self._tail(sizes)[()]

    def margin(self, confidence: float = 0.95) -> float:
        """Return the least size that the noise stays within, with this probability."""
        with np.errstate(all="ignore"):
            return float(self._margin(1 - checks.share("confidence", confidence)))

    def simulate(self, value: ArrayLike, size: Shape | None = None, *, seed: Seed) -> Floats:
        """Draw many independent releases quickly, for simulation only.

        The noise is seeded and floating-point, so it protects nobody. `value` is broadcast to
        `size`, and each entry stands for a release of its own.
        """
        values = floats("value", value)
        shape = values.shape if size is None else size
        with np.errstate(all="ignore"):
            return values + self._simulated_noise(np.random.default_rng(seed), shape)

    def _tail(self, sizes: Floats) -> Floats:
        beyond = self._beyond(np.abs(sizes))
        return np.where(sizes >= 0, beyond, 1 - beyond)

    @abstractmethod
    def _beyond(self, sizes: Floats) -> Floats:
        """Return the probability that the noise is above each size, for sizes of 0 or more."""

    @abstractmethod
    def _density(self, sizes: Floats) -> Floats: ...

    @abstractmethod
    def _margin(self, miss: float) -> float: ...

    @abstractmethod
    def _simulated_noise(self, rng: np.random.Generator, shape: Shape) -> Floats: ...
