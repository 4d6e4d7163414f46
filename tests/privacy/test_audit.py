"""Each mechanism's ε, measured from its outputs on a pair of neighbours.

The audit gives a lower bound on ε that is wrong once in 10^9 runs, so the unseeded releases can be
audited too.
"""

from functools import partial

import numpy as np
import pytest
from scipy.stats import beta

from fedmeta.privacy import (
    Exponential,
    Gaussian,
    Geometric,
    Laplace,
    PreRounded,
    RandomizedResponse,
    SmoothMedian,
    Staircase,
    queries,
)

DELTA = 0.05


def audited_epsilon(one, other, thresholds, delta=0):
    """Bound ε from below by Clopper-Pearson limits on the events "above t" and "at most t"."""
    trials, miss = len(one), 1e-9 / (4 * len(thresholds))
    above = np.array([np.greater.outer(each, thresholds).sum(axis=0) for each in (one, other)])
    hits = np.hstack([above, trials - above])
    least = np.where(hits > 0, beta.ppf(miss, np.maximum(hits, 1), trials - hits + 1), 0)
    most = np.where(hits < trials, beta.isf(miss, hits + 1, np.maximum(trials - hits, 1)), 1)
    return np.log(max(1, ((least - delta) / most[::-1]).max()))


# A mechanism at a given ε, two neighbours, and the thresholds to try.
CASES = {
    "laplace": (partial(Laplace, sensitivity=1), 0, 1, [0, 1]),
    "geometric": (partial(Geometric, sensitivity=1), 0, 1, [0.5]),
    "staircase": (partial(Staircase, sensitivity=1), 0, 1, [0.4, 0.6, 1]),
    "gaussian": (partial(Gaussian, sensitivity=1, delta=DELTA), 0, 1, [1, 1.5, 2.3]),
    "pre-rounded": (partial(PreRounded, sensitivity=10, step=10), 5, 15, [5, 15, 25]),
    "pre-rounded, part cell": (partial(PreRounded, sensitivity=10, step=8), 3, 13, [4, 12]),
    "exponential": (partial(Exponential, sensitivity=1), [1] + [0] * 9, [0] + [1] * 9, [0.5]),
    "randomized response": (RandomizedResponse, 0, 1, [0.5]),
}


def simulated(mechanism, value, seed):
    return mechanism.simulate(value, 400_000, seed=seed)


def released(mechanism, value, trials):
    if isinstance(mechanism, Laplace | Geometric | Gaussian | RandomizedResponse):
        return mechanism.release([value] * 2 * trials)  # quicker, with noise for each entry
    draw = mechanism.select if isinstance(mechanism, Exponential) else mechanism.release
    return [draw(value) for _ in range(trials)]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("true_epsilon", "caught"), [(1, False), (1.2, True)])
def test_simulations_keep_epsilon_and_a_fifth_more_is_caught(case, true_epsilon, caught):
    kind, *neighbours, thresholds = CASES[case]
    mechanism = kind(epsilon=true_epsilon)
    outputs = [simulated(mechanism, each, seed) for seed, each in enumerate(neighbours)]
    found = audited_epsilon(*outputs, thresholds, getattr(mechanism, "delta", 0))
    assert found > 0.8
    assert (found > 1) == caught


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("true_epsilon", "caught"), [(1, False), (2, True)])
@pytest.mark.slow
def test_releases_keep_epsilon_and_too_little_noise_is_caught(case, true_epsilon, caught):
    kind, *neighbours, thresholds = CASES[case]
    mechanism = kind(epsilon=true_epsilon)
    outputs = [released(mechanism, each, 8000) for each in neighbours]
    assert (audited_epsilon(*outputs, thresholds, getattr(mechanism, "delta", 0)) > 1) == caught


@pytest.mark.parametrize(("true_epsilon", "caught"), [(1, False), (4, True)])
def test_the_smooth_median_keeps_epsilon(true_epsilon, caught):
    median = SmoothMedian(epsilon=true_epsilon, bounds=(0, 1))
    outputs = [simulated(median, rows, seed) for seed, rows in enumerate([[0, 0, 1], [0, 1, 1]])]
    assert (audited_epsilon(*outputs, [0.01, 0.5, 0.99]) > 1) == caught


def test_rounding_ties_to_even_is_caught_spending_double():
    noise = Geometric(epsilon=1, sensitivity=10, step=10)
    outputs = [simulated(noise, round(value, -1), seed) for seed, value in enumerate([5, 15])]
    assert audited_epsilon(*outputs, [5, 15]) > 1.9


@pytest.mark.parametrize("mechanism", ["laplace", "geometric", "staircase"])
@pytest.mark.parametrize(("true_epsilon", "caught"), [(1, False), (4, True)])
def test_a_histogram_pays_for_both_counts_that_a_row_moves(mechanism, true_epsilon, caught):
    def evidence(row):
        values, settings = [0, 1] * 20 + [row], {"epsilon": true_epsilon, "mechanism": mechanism}
        query = queries.histogram(values, categories=[0, 1], **settings)
        counts = np.clip([query.answer()["value"] for _ in range(800)], 20, 21)
        return counts[:, 1] - counts[:, 0]

    assert (audited_epsilon(evidence(0), evidence(1), [-0.9, 0.9]) > 1) == caught
