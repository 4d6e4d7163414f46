"""What smoothing hides, and which synthetic tables may be published."""

import numpy as np
import pandas as pd
import pytest

from fedmeta.release.synthetic import synthesize

METHODS = ["linear", "tree", "forest", pytest.param("network", marks=pytest.mark.slow)]
RNG, ROWS = np.random.default_rng(0), 600
GROUP = np.array(list("abcd") * (ROWS // 4))
LEVEL = np.arange(ROWS) % 4
PAY = RNG.lognormal(10 + LEVEL / 4, 0.5).round()
COIN = RNG.choice(["yes", "no"], ROWS)


def made_from(values, group=GROUP, **options):
    table = {"group": group, "value": values}
    return synthesize(table, identifying="group", sensitive="value", seed=0, **options)


def drawn(made):
    return np.concatenate([copy["value"] for copy in made.copies])


@pytest.mark.parametrize("method", METHODS)
def test_exact_values_and_extremes_are_not_handed_out(method):
    pay = np.append(PAY[1:], 9_876_543)
    made = made_from(pay, method=method)
    assert made.verdict.publishable
    assert np.isin(pay, drawn(made)).mean() < 0.1
    assert np.sort(pay)[3] < drawn(made).min() < drawn(made).max() < np.sort(pay)[-4]
    assert not np.isin(np.sort(pay)[[4, -5]], drawn(made)).any()


def test_smoothing_keeps_the_distribution_its_peaks_and_its_relations():
    pay = np.where(RNG.random(ROWS) < 0.3, 0, PAY)
    values = drawn(made_from(pay, copies=20))
    assert (values == 0).mean() == pytest.approx((pay == 0).mean(), abs=0.02)
    levels = [0.4, 0.6, 0.9]
    assert np.quantile(values, levels) == pytest.approx(np.quantile(pay, levels), rel=0.05)
    for name in "abcd":
        mean = values[np.tile(GROUP, 20) == name].mean()
        assert mean == pytest.approx(pay[name == GROUP].mean(), rel=0.08)


@pytest.mark.parametrize("people", [1, 5, 8, 12])
def test_a_few_amounts_among_zeros_are_not_handed_out(people):
    debts = np.append(PAY[:people], np.zeros(ROWS - people))
    assert not np.isin(PAY[:people], drawn(made_from(debts))).any()


def test_times_are_smoothed_too():
    times = pd.Series(pd.Timestamp("2020") + pd.to_timedelta(PAY * 1009, unit="s"))
    assert times.isin(drawn(made_from(times))).mean() < 0.01


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_a_value_that_the_identifying_columns_decide_is_withheld(method, full):
    verdict = made_from(4 - LEVEL, method=method, full=full).verdict
    assert not verdict.publishable
    assert "knows 'group' reads the real 'value'" in verdict.disclosures[0]


WARD = np.where(np.arange(ROWS) < 6, "small", GROUP)
IN_FIVES = (np.arange(ROWS) // 5).astype(str)


@pytest.mark.parametrize(
    ("values", "group", "message"),
    [
        (1000 * LEVEL + RNG.normal(0, 5, ROWS), GROUP, "reads the real 'value' of"),
        (np.where(RNG.random(ROWS) < 0.05, "other", GROUP), GROUP, "reads the real 'value' of"),
        (np.where(WARD == "small", "yes", COIN), WARD, "One such group is 'small'"),
        (np.where(GROUP == "a", "yes", COIN), GROUP, "of 150 people"),
        (np.where(GROUP == "a", 0, PAY), GROUP, "of 150 people"),
        (np.where(GROUP == "a", "ticked", None), GROUP, "of 100% of the people"),
        ([None] * ROWS, GROUP, "Everyone has the same"),
        (["yes"] * ROWS, GROUP, "Everyone has the same"),
        (["leprosy", *COIN[1:]], GROUP, "fewer than 5 people have 'leprosy'"),
        (PAY, np.arange(ROWS), "Take 'group' out of --identifying"),
        (RNG.permutation(np.arange(ROWS) % 100).astype(str), IN_FIVES, "exactly one real person"),
    ],
)
def test_each_kind_of_disclosure_is_found(values, group, message):
    (disclosure,) = made_from(values, group).verdict.disclosures
    assert message in disclosure


@pytest.mark.parametrize(
    "values",
    [
        COIN,
        [None, *COIN[1:]],
        np.where(COIN == "yes", "ticked", None),
        np.where(GROUP == "a", np.nan, PAY),
        LEVEL + RNG.integers(4, size=ROWS),
        RNG.random(ROWS) < 0.1 + LEVEL / 4,
        (RNG.random(ROWS) < 0.1) & (GROUP != "a"),
    ],
)
def test_an_ordinary_relation_or_a_rare_gap_may_be_published(values):
    assert made_from(values).verdict.disclosures == []


def test_none_nan_and_pandas_na_are_one_missing_value_and_the_text_na_is_not():
    gaps = [None, np.nan, pd.NA, None, pd.NaT]
    made = made_from(PAY[:25], group=[*gaps, *["NA", "EU"] * 10])
    assert made.copies[0]["group"].tolist() == [None] * 5 + ["NA", "EU"] * 10
    assert made.verdict.publishable


@pytest.mark.parametrize("values", [np.sort(PAY), -np.sort(PAY), np.sort(COIN)])
def test_rows_that_are_sorted_by_a_sensitive_column_are_withheld(values):
    (disclosure,) = made_from(values).verdict.disclosures
    assert "sorted by 'value'" in disclosure
    assert made_from(values, full=True).verdict.publishable


def test_a_smoothed_number_does_not_hide_copied_people():
    rng = np.random.default_rng(0)
    table = {
        "group": np.array([f"g{n % (ROWS // 5)}" for n in range(ROWS)]),
        "job": rng.choice([f"j{n}" for n in range(25)], ROWS),
        "pay": PAY,
    }
    made = synthesize(table, identifying="group", sensitive=["job", "pay"], seed=0)
    (disclosure,) = made.verdict.disclosures
    assert "exactly one real person in 'group'" in disclosure
    assert "'pay'" not in disclosure
