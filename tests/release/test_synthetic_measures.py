from collections import Counter
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from scipy import stats

from fedmeta.release.synthetic import (
    combine,
    copied_rows,
    interval_overlap,
    match_risk,
    risk,
    synthesize,
    utility,
)
from fedmeta.tables import read_table


@pytest.mark.parametrize(
    ("full", "interval"), [(False, (8.5161, 13.4839)), (True, (7.0735, 14.9265))]
)
def test_the_combining_rules_give_the_reference_intervals(full, interval):
    combined = combine([10, 12, 11, 13, 9], [1] * 5, full=full)
    assert combined.interval == pytest.approx(interval, abs=5e-5)
    assert not combined.adjusted


def test_copies_that_agree_fall_back_on_their_own_variance():
    partial = combine([3, 3], [4, 4], full=False)
    assert partial.interval == pytest.approx(stats.norm.interval(0.95, 3, 2))
    full = combine([3, 3.1], [4, 4], full=True, size_ratio=2)
    assert (full.variance, full.adjusted) == (8, True)


@pytest.mark.parametrize(
    ("estimates", "variances"),
    [([1], [1]), ([1, 2], [1]), ([1, np.nan], [1, 1]), ([1, 2], [1, -1])],
)
def test_bad_estimates_are_refused(estimates, variances):
    with pytest.raises(ValueError, match="variance"):
        combine(estimates, variances, full=False)


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.slow
def test_combined_intervals_cover_the_population_mean(full):
    rng, covered = np.random.default_rng(0), 0
    for seed in range(200):
        table = {"y": rng.normal(size=100)}
        made = synthesize(table, sensitive=["y"], method="linear", full=full, seed=seed)
        drawn = np.array([copy["y"] for copy in made.copies])
        low, high = made.combine(drawn.mean(axis=1), drawn.var(axis=1, ddof=1) / 100).interval
        covered += low < 0 < high
    assert 0.88 <= covered / 200 <= 0.99


@pytest.mark.parametrize(
    ("other", "overlap"),
    [((0, 2), 1), ((1, 5), 0.375), ((3, 4), 0), ((-999, 1001), 0.5005), ((1, 1), 0.5)],
)
def test_interval_overlap(other, overlap):
    assert interval_overlap((0, 2), other) == pytest.approx(overlap)


def test_utility_matches_its_definitions_and_sees_a_broken_relation():
    rng = np.random.default_rng(0)
    x = rng.normal(size=1000)
    real = {"x": x, "y": x + rng.normal(0, 0.1, 1000), "flag": 1.0 * (x > -1.7)}
    made = synthesize(real, identifying=["x"], sensitive=["y", "flag"], copies=2, seed=0)

    def scored(name, values):
        return utility(real, replace(made, copies=[real | {name: values}] * 2))[name]

    same, shuffled = scored("y", real["y"]), scored("y", rng.permutation(real["y"]))
    assert (same.overlap, same.kl_score, same.pair_score) == pytest.approx((1, 1, 1))
    assert (shuffled.kl_score, shuffled.pair) == (pytest.approx(1), "x")
    assert shuffled.pair_score < 0.3
    assert scored("flag", np.ones(1000)).kl_score < 0.9

    error = stats.sem(real["y"]) * stats.norm.ppf(0.975)
    shifted = scored("y", real["y"] + error)
    edges = [-np.inf, *(np.sort(real["y"])[99:900:100] + 1e-12), np.inf]
    counts = [np.histogram(each, edges)[0] + 0.5 for each in (real["y"], real["y"] + error)]
    assert shifted.overlap == pytest.approx(0.5)
    assert shifted.kl_score == pytest.approx(np.exp(-stats.entropy(*counts)))


def by_definition(real, copies, tolerance):
    def near(a, b, width):
        return a == b or (a != a and b != b) or abs(a - b) <= width

    rows, unique, right = range(len(real["a"])), 0, 0
    for target in rows:
        chance = Counter()
        for copy in copies:
            found = [
                row
                for row in rows
                if all(near(real[k][target], copy[k][row], tolerance.get(k, 0)) for k in real)
            ]
            chance.update({row: Fraction(1, len(found)) for row in found})
        top = [row for row in chance if chance[row] == max(chance.values())]
        unique, right = unique + (len(top) == 1), right + (top == [target])
    return right / len(rows), 1 - right / unique


@pytest.mark.parametrize("tolerance", [{}, {"b": 1}, {"b": 2, "c": 1}])
def test_match_rates_equal_a_search_of_every_pair(tolerance, monkeypatch):
    monkeypatch.setattr(risk, "_PAIRS_AT_ONCE", 20)
    rng = np.random.default_rng(0)
    real = {
        name: 1.0 * rng.integers(size, size=60) for name, size in (("a", 2), ("b", 9), ("c", 5))
    }
    real["b"][::10] = np.nan
    copies = [real | {"b": real["b"] + rng.integers(-2, 3, 60)} for _ in range(3)]
    found = match_risk(real, copies, list(real), tolerance)
    assert (found.true_rate, found.false_rate) == pytest.approx(
        by_definition(real, copies, tolerance)
    )


def test_a_tolerance_includes_its_ends_and_no_pick_has_no_false_rate():
    real, copy = {"x": [9.2, 5.0]}, {"x": [9.4, 7.0]}
    assert match_risk(real, [copy], ["x"], {"x": 0.2}).true_rate == 0.5
    assert match_risk(real, [copy], ["x"]).false_rate is None


def test_targets_are_sampled_when_nearly_every_pair_matches(monkeypatch):
    monkeypatch.setattr(risk, "MOST_PAIRS", 1_000_000)
    real = {"x": np.append(np.linspace(0, 1, 2000), 10.0 * np.arange(1, 2001))}
    found = match_risk(real, [real], ["x"], {"x": 1})
    assert found.targets == 999
    assert found.true_rate == pytest.approx(0.5, abs=0.05)


def test_copied_rows_tell_unique_rows_from_common_ones():
    real = {"a": ["x", "x", "y", None], "b": [1, 1, 2, np.nan]}
    copy = {"a": ["x", "y", "y", None, "z"], "b": [1, 1, 2, np.nan, 1]}
    found = copied_rows(real, [copy], ["a", "b"])
    assert (found.any_row, found.unique_row) == (0.6, 0.4)
    for copies, names in [([], ["a"]), ([copy], [])]:
        with pytest.raises(ValueError, match="at least one"):
            copied_rows(real, copies, names)


@pytest.mark.parametrize(
    ("method", "reference"), [("linear", (0.93, 0.04, 0.95)), ("tree", (0.997, 0.06, 0.79))]
)
def test_red_wine_gives_the_reference_scores(real_data, method, reference):
    if not (file := real_data / "tables" / "winequality-red.csv").exists():
        pytest.skip("FEDMETA_DATA has no wine table")
    source = read_table(file)
    real = {name: source.column(name).numbers() for name in source.names}
    others = [name for name in real if name != "alcohol"]
    made = synthesize(real, identifying=others, sensitive=["alcohol"], method=method, seed=7)
    floor = {"floor": np.floor(real["fixed acidity"])}
    keys = ["quality", "floor", "alcohol"]
    found = match_risk(real | floor, [c | floor for c in made.copies], keys, {"alcohol": 0.2})
    scores = (utility(real, made)["alcohol"].kl_score, found.true_rate, found.false_rate)
    assert scores == pytest.approx(reference, abs=0.04)
