"""DP-FedAvg, with one client as the unit.

theta <- theta + (sum_k clip(delta_k) + N(0, (z C)^2)) / (q M)

No term may depend on another client's data. So weights are equal, the denominator is fixed, and
a reply that is missing, malformed or screened out counts as zero.
"""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedmeta.messages import Update
from fedmeta.privacy import samplers
from fedmeta.randomness import stream
from fedmeta.server.strategy import Aggregate, screen

_ROUNDING = 1 - 1e-9  # so that a clipped update is not longer than the clip by its last bits


@dataclass(frozen=True, kw_only=True)
class PrivateAverage(ABC):
    clip: float  # C
    noise_multiplier: float  # z
    clients: int  # M
    per_round: int  # q M

    @abstractmethod
    def sample(self, round_number: int, clients: Sequence[int]) -> list[int]:
        """Take each client independently, with probability q."""

    @abstractmethod
    def add_noise(self, round_number: int, total: NDArray[np.float64]) -> NDArray[np.float64]: ...

    def average(
        self,
        round_number: int,
        updates: Mapping[int, Update],
        parameters: int,
        max_norm: float | None,
    ) -> Aggregate:
        result, total = screen(updates, max_norm), np.zeros(parameters)
        for client in result.accepted:
            scale = _ROUNDING * self.clip / max(result.norms[client], self.clip)
            total += np.float64(scale) * updates[client].change
        result.mean = self.add_noise(round_number, total) / self.per_round
        return result


@dataclass(frozen=True, kw_only=True)
class SecretAverage(PrivateAverage):
    """The operating system's randomness, and OpenDP's sampler."""

    def sample(self, round_number: int, clients: Sequence[int]) -> list[int]:
        return [each for each in clients if secrets.randbelow(self.clients) < self.per_round]

    def add_noise(self, round_number: int, total: NDArray[np.float64]) -> NDArray[np.float64]:
        return samplers.gaussian(total, self.noise_multiplier * self.clip)


@dataclass(frozen=True, kw_only=True)
class SeededAverage(PrivateAverage):
    """For simulation. Whoever knows the seed can subtract the noise."""

    seed: int

    def sample(self, round_number: int, clients: Sequence[int]) -> list[int]:
        coins = stream(self.seed, "sample", round_number).integers(self.clients, size=self.clients)
        return [each for each in clients if coins[each] < self.per_round]

    def add_noise(self, round_number: int, total: NDArray[np.float64]) -> NDArray[np.float64]:
        noise = stream(self.seed, "noise", round_number).standard_normal(len(total))
        return total + self.noise_multiplier * self.clip * noise
