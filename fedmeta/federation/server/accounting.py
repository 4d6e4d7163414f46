"""The guarantee of DP training, from dp-accounting's privacy loss distributions.

Neighbouring federations differ in all of one client's data. The statistics and `fedmeta privacy`
replace a row too, so the charges in a ledger add up.
"""

import math
from dataclasses import dataclass
from functools import cache

from fedmeta.core.extras import require
from fedmeta.federation.server.settings import LEAST_NOISE, DPConfig

_MOST_NOISE = 1e6
_TOLERANCE = 1e-3  # of the calibrated multiplier, relative


@dataclass(frozen=True)
class Account:
    rounds: int
    sampling_rate: float  # of Poisson sampling; 1: every client, and no amplification
    noise_multiplier: float  # the noise's deviation in each weight of the sum, over the clip
    epsilon: float  # infinite without noise
    delta: float


def account(settings: DPConfig, rounds: int, sampling_rate: float) -> Account:
    """Settle the noise, and say what it buys if sampling and noise are secret."""
    require("dp_accounting", "privacy", f"dp={settings.name}")

    def epsilon(noise: float) -> float:
        return epsilon_of(noise, rounds, sampling_rate, settings.delta)

    if (noise := settings.noise_multiplier) is not None:
        return Account(rounds, sampling_rate, noise, epsilon(noise), settings.delta)
    low, high = LEAST_NOISE, _MOST_NOISE
    while high > low * (1 + _TOLERANCE):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if epsilon(middle) <= settings.epsilon else (middle, high)
    # The target is the larger, and a valid bound even where another machine rounds differently.
    return Account(
        rounds, sampling_rate, high, max(settings.epsilon, epsilon(high)), settings.delta
    )


@cache
def epsilon_of(noise_multiplier: float, rounds: int, sampling_rate: float, delta: float) -> float:
    """Return an upper bound, rounded up to four decimals."""
    import dp_accounting

    if noise_multiplier == 0:
        return math.inf
    event = dp_accounting.GaussianDpEvent(noise_multiplier)
    if sampling_rate < 1:
        event = dp_accounting.PoissonSampledDpEvent(sampling_rate, event)
    # The grid grows with the losses, to bound time and memory. Any grid gives an upper bound.
    interval = 4e-3 * math.sqrt(sampling_rate) / noise_multiplier * max(1, math.sqrt(rounds) / 10)
    relation = dp_accounting.NeighboringRelation.REPLACE_ONE
    accountant = dp_accounting.pld.PLDAccountant(relation, interval).compose(event, rounds)
    exact = float(accountant.get_epsilon(delta))
    return max(math.ceil(exact * 1e4), 1) / 1e4 if math.isfinite(exact) else exact
