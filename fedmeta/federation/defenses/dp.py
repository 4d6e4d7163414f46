"""DP-FedAvg, with one client as the unit.

theta <- theta + (sum_k clip(delta_k) + N(0, (z C)^2)) / (q M)

No term may depend on another client's data. So weights are equal, the denominator is fixed, and
a reply that is missing, malformed or screened out counts as zero.
"""

import secrets
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedmeta.core.arrays import length
from fedmeta.core.randomness import stream
from fedmeta.federation.defenses.base import Decision, Defense, Updates

_ROUNDING = 1 - 1e-9  # so that a clipped update is not longer than the clip by its last bits


@dataclass(frozen=True, kw_only=True)
class PrivateMean(Defense):
    clip: float  # C
    noise_multiplier: float  # z
    clients: int  # M
    per_round: int  # q M

    @abstractmethod
    def sample(self, round_number: int, clients: Sequence[int]) -> list[int]:
        """Take each client independently, with probability q."""

    @abstractmethod
    def add_noise(self, round_number: int, total: NDArray[np.float64]) -> NDArray[np.float64]: ...

    def aggregate(self, updates: Updates) -> Decision:
        total = np.zeros(len(updates.weights))
        for change in updates.changes:
            total += np.float64(_ROUNDING * self.clip / max(length(change), self.clip)) * change
        return Decision(self.add_noise(updates.round_number, total) / self.per_round)


@dataclass(frozen=True, kw_only=True)
class SecretMean(PrivateMean):
    """The operating system's randomness, and OpenDP's sampler."""

    def sample(self, round_number: int, clients: Sequence[int]) -> list[int]:
        return [each for each in clients if secrets.randbelow(self.clients) < self.per_round]

    def add_noise(self, round_number: int, total: NDArray[np.float64]) -> NDArray[np.float64]:
        from fedmeta.privacy import samplers

        return samplers.gaussian(total, self.noise_multiplier * self.clip)


@dataclass(frozen=True, kw_only=True)
class SeededMean(PrivateMean):
    """For simulation. Whoever knows the seed can subtract the noise."""

    seed: int
    address: Sequence[int] = ()  # tells its draws from those of other cohorts

    def sample(self, round_number: int, clients: Sequence[int]) -> list[int]:
        rng = stream(self.seed, "sample", round_number, *self.address)
        coins = rng.integers(self.clients, size=max(clients, default=0) + 1)
        return [each for each in clients if coins[each] < self.per_round]

    def add_noise(self, round_number: int, total: NDArray[np.float64]) -> NDArray[np.float64]:
        rng = stream(self.seed, "noise", round_number, *self.address)
        noise = rng.standard_normal(len(total))
        return total + self.noise_multiplier * self.clip * noise
