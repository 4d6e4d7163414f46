import numpy as np
import pytest
from scipy import stats

from fedmeta.evaluation.intervals import estimate


def test_the_interval_is_students_when_episodes_vary():
    shares = [0.2, 0.9, 0.5, 0.65, 0.3, 0.7]
    expected = stats.ttest_1samp(shares, 0).confidence_interval()
    assert estimate(shares, 20) == pytest.approx((np.mean(shares), *expected))


@pytest.mark.parametrize("hits", [0, 7, 20])
def test_the_interval_is_wilsons_when_episodes_agree(hits):
    expected = stats.binomtest(10 * hits, 200).proportion_ci(method="wilson")
    found = estimate([hits / 20] * 10, 20)
    assert found == pytest.approx((hits / 20, *expected))
    assert found.low <= found.mean <= found.high


def test_one_episode_says_nothing_of_the_spread():
    assert estimate([0.5], 20) == (0.5, 0, 1)
