"""A statistic is of the values that are present, and hides which those are."""

import math
import statistics

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedmeta.privacy import Gaussian, Staircase, queries

HOLED = [10, None, 20, math.nan, 90, pd.NA, np.float32("nan")]


@pytest.mark.parametrize("values", [HOLED, np.array(HOLED, object), pd.Series(HOLED, dtype=object)])
def test_none_nan_and_na_are_one_missing_value(values):
    def value(query, **settings):
        return query(values, epsilon=1e12, **settings).answer()["value"]

    assert value(queries.mean, bounds=(0, 1000)) == pytest.approx(40)
    assert value(queries.median, bounds=(0, 1000)) == 20
    assert value(queries.median, bounds=(0, 1000), mechanism="smooth") == pytest.approx(20, abs=0.1)
    assert value(queries.maximum, bounds=(0, 1000)) >= 90
    assert value(queries.maximum, bounds=(0, 1000), mechanism="laplace") == pytest.approx(90)
    for bins in ({"edges": [0, 15, 50, 100]}, {"categories": [10, 20, 90]}):
        assert value(queries.histogram, **bins) == [1, 1, 1]
        assert value(queries.histogram, **bins, rest=True) == [1, 1, 1, 4]


def test_a_missing_flag_is_not_counted():
    answer = queries.count([True, None, math.nan, pd.NA, False], epsilon=1e12).answer()
    assert (answer["value"], answer["rows"]) == (1, 5)


@given(st.lists(st.integers(0, 9), min_size=1, max_size=6), st.integers(0, 7))
def test_missing_values_do_not_move_the_lower_median(present, missing):
    padded = queries._balanced(np.array(present + [math.nan] * missing), (0, 9))
    assert statistics.median_low(padded) == statistics.median_low(present)


@pytest.mark.parametrize("mechanism", queries.MECHANISMS["mean"])
@pytest.mark.parametrize(("truth", "present"), [(0.02, 900), (0.5, 900), (0.9, 100), (0.9, 5)])
def test_a_means_margin_covers_95_in_100(monkeypatch, mechanism, truth, present):
    rng = np.random.default_rng(0)
    monkeypatch.setattr(queries, "add_noise", lambda noise, sums: noise.simulate(sums, seed=rng))
    values = [truth] * present + [None] * (1000 - present)
    delta = 1e-6 * (mechanism == "gaussian")
    query = queries.mean(values, bounds=(0, 1), epsilon=1, mechanism=mechanism, delta=delta)
    answers = pd.DataFrame([query.answer() for _ in range(1000)])
    errors = (answers.value - truth).abs()
    assert (errors <= answers.margin).mean() >= 0.935  # 95%, less two standard errors
    if present == 900:
        assert errors.mean() == pytest.approx(answers.expected_error.mean(), rel=0.15)
        assert errors.quantile(0.95) > answers.margin.mean() / 2.2


def test_a_mean_of_no_values_claims_nothing():
    answer = queries.mean([None] * 9, bounds=(0, 10), epsilon=1e9).answer()
    assert answer["margin"] >= 10


@pytest.mark.parametrize("mechanism", ["geometric", "staircase", "gaussian"])
@pytest.mark.parametrize("other", [None, 1])
def test_the_sum_and_the_count_together_cost_the_stated_epsilon(monkeypatch, mechanism, other):
    calls = []
    monkeypatch.setattr(queries, "add_noise", lambda *call: calls.append(call) or call[1])
    delta = 1e-6 * (mechanism == "gaussian")
    for row in (0, other):
        queries.mean(
            [0.3, row], bounds=(0, 1), epsilon=1, mechanism=mechanism, delta=delta
        ).answer()
    (noise, first), (same, second) = calls
    moves = np.abs(np.subtract(first, second)) / noise.sensitivity
    assert noise == same
    if isinstance(noise, Staircase):
        assert np.ceil(moves).sum() * noise.epsilon <= 1
    else:
        assert np.linalg.norm(moves, 2 if isinstance(noise, Gaussian) else 1) * noise.epsilon <= 1


def test_a_complete_column_has_the_margin_of_one_noise():
    answer = queries.mean([1] * 50, bounds=(0, 10), epsilon=2, complete=True).answer()
    assert answer["margin"] == pytest.approx(math.log(20) * 10 / 50 / 2)
