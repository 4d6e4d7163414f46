"""Real pandas objects, wherever the libraries take values."""

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import cross_val_predict

from fedmeta import transparency
from fedmeta.privacy import PrivacyError, queries
from fedmeta.release import PrivateKernelDensity, PrivateRidge, PrivateSVM
from fedmeta.release.synthetic import copied_rows, match_risk, synthesize, utility

RNG, ROWS = np.random.default_rng(0), 200
DAYS = pd.to_timedelta(RNG.integers(3000, size=ROWS), unit="D")
FRAME = pd.DataFrame(
    {
        "x": RNG.random(ROWS),
        "code": pd.Categorical(RNG.choice([100, 250, 900], ROWS)),
        "kids": pd.array(RNG.choice([0, 1, 2, None], ROWS), "Int64"),
        "account": pd.array(RNG.choice([2**60 + 1, 2**60 + 2, None], ROWS), "Int64"),
        "owns": pd.array(RNG.choice([True, False, None], ROWS), "boolean"),
        "town": pd.array(RNG.choice(["a", "b", None], ROWS), "string"),
        "born": (pd.Timestamp("1980") + DAYS)
        .tz_localize("Europe/Oslo")
        .where(RNG.random(ROWS) < 0.9),
        "seen": pd.Timestamp("2024", tz="Europe/Oslo")
        + pd.to_timedelta(np.arange(ROWS) * 10**13 + 7),
        "stay": DAYS / 24,
    }
)
OTHERS = list(FRAME)[1:]


def test_a_copy_has_values_of_the_frames_own_types():
    made = synthesize(FRAME, identifying=["x"], sensitive=OTHERS, method="linear", copies=2, seed=0)
    copy = pd.DataFrame(made.copies[0]).infer_objects()
    assert made.categorical == ["code", "account", "owns", "town"]
    for name in [*made.categorical, "kids"]:
        assert set(made.copies[0][name][copy[name].notna()]) == set(FRAME[name].dropna()), name
    for name in OTHERS:
        assert copy[name].isna().any() == FRAME[name].isna().any(), name
    for name in ("born", "seen", "stay"):
        assert copy[name].dropna().between(FRAME[name].min(), FRAME[name].max()).all()
        assert not copy[name].isin(FRAME[name]).all()
    assert (copy.born.dropna().dt.hour == 0).all()
    assert str(copy.seen.dt.tz) == "Europe/Oslo"
    assert utility(FRAME, made)["born"].kl_score > 0.8


def test_identifying_columns_come_back_as_they_were():
    made = synthesize(FRAME, identifying=OTHERS, sensitive=["x"], copies=2, seed=0)
    back = pd.DataFrame(made.copies[0], dtype=object)[OTHERS].astype(FRAME.dtypes[OTHERS])
    pd.testing.assert_frame_equal(back, FRAME[OTHERS])
    assert copied_rows(FRAME, made.copies, OTHERS).any_row == 1
    assert match_risk(FRAME, made.copies, ["seen"]).true_rate == 1


def test_series_are_paired_by_index_and_a_missing_flag_is_false():
    table = {"x": FRAME.x, "kids": FRAME.kids[::-1]}
    options = {"identifying": ["kids"], "sensitive": ["x"], "copies": 2, "method": "linear"}
    # Seeded, since a draw that is cut to the range may give an extreme row its own value.
    copy = synthesize(table, where=FRAME.owns.sort_values(), seed=0, **options).copies[0]
    kept = ~FRAME.owns.fillna(False).to_numpy(bool)[::-1]
    assert np.array_equal(copy["x"] == FRAME.x.to_numpy()[::-1], kept)
    assert queries.count(FRAME.kids > 0, epsilon=1e9).answer()["value"] == (FRAME.kids > 0).sum()


def test_rows_that_cannot_be_paired_by_label_are_named_and_categories_sort_by_value():
    rule, sex = pd.Series([1, 0]), pd.Series(pd.Categorical(["m", "f"], ["m", "f"]), [7, 7])
    with pytest.warns(UserWarning, match="paired by position"):
        assert transparency.parity([1, 1], rule, protected=sex).rates.tolist() == [0, 1]


def test_a_missing_value_is_one_whatever_its_type():
    for name in ("kids", "owns"):
        counts = queries.histogram(FRAME[name], edges=[0, 1, 2], rest=True, epsilon=1e9).answer()
        assert counts["value"][-1] == FRAME[name].isna().sum()
        mean = queries.mean(FRAME[name], bounds=(0, 2), epsilon=1e9).answer()
        assert mean["value"] == pytest.approx(FRAME[name].mean())


def test_a_report_keeps_labels_their_order_and_their_rows():
    level = pd.Series(pd.Categorical(["low", "top", "mid", "low"], ["low", "mid", "top"], True))
    town, rule = pd.Series(["a", None, np.nan, pd.NA], dtype=object), pd.Series([0, 1, 0.5, 0])
    records = transparency.Records.from_rows({"town": town}, {"level": level}, rule[::-1])
    assert records.public[0].labels == ("?", "a")
    assert (records.private[0].labels, records.private[0].ordered) == (("low", "mid", "top"), True)
    assert records.rule.tolist() == [0, 0.5, 1, 0]
    ones = pd.Series([1, 1, 1, 1])
    for labels in (level, town):
        expected = rule.groupby(labels, observed=True, dropna=False).mean().tolist()
        assert transparency.parity(ones, rule, protected=labels[::-1]).rates.tolist() == expected


X = pd.DataFrame({"age": RNG.uniform(20, 80, ROWS), "share": RNG.random(ROWS)})
LOW, HIGH = pd.Series({"share": 0, "age": 18}), pd.Series({"other": 5, "age": 90, "share": 1})
BOTH = pd.DataFrame({"low": LOW, "high": HIGH[LOW.index]})


@pytest.mark.parametrize("bounds", [(LOW, HIGH), (dict(LOW), [90, 1]), BOTH, BOTH.T], ids=range(4))
def test_bounds_and_bandwidths_are_matched_by_name(bounds):
    ridge = PrivateRidge(epsilon=1, bounds_X=bounds, bounds_y=(0, 1)).fit(X, X.share)
    assert ridge.model_.bounds_X == [[18, 0], [90, 1]]
    widths = pd.Series({"share": 0.2, "age": 9})
    density = PrivateKernelDensity(epsilon=1, delta=1e-6, bounds_X=bounds, bandwidth=widths)
    assert density.fit(X).model_.settings["bandwidth"] == pytest.approx([9, 0.2])


def test_what_a_frame_leaves_in_doubt_is_named():
    ridge = PrivateRidge(epsilon=1, bounds_X=(LOW, HIGH), bounds_y=(0, 1))
    with pytest.raises(PrivacyError, match="nothing for the column 'years'"):
        ridge.fit(X.rename(columns={"age": "years"}), X.share)
    with pytest.warns(UserWarning, match="paired by position"):
        ridge.fit(X, X.share[::-1])
    with pytest.warns(UserWarning, match="taken as amounts"):
        ridge.fit(X.assign(age=FRAME.code), X.share)


@pytest.mark.parametrize("dtype", [object, "string", "category"])
def test_an_svm_takes_text_labels_and_scikit_learns_cross_validation(dtype):
    y = pd.Series(np.where(X.age > 50, "old", "young")).astype(dtype)
    svm = PrivateSVM(epsilon=1e4, delta=1e-3, bounds_X=(LOW, HIGH), classes=y.unique(), C=1)
    assert svm.set_params(frequencies=32).fit(X, y).score(X, y) > 0.8
    scores = cross_val_predict(svm, X, y, cv=2, method="decision_function")
    assert np.mean((scores > 0) == (y == "young")) > 0.8


@pytest.mark.parametrize("dtype", [object, "string", "category"])
def test_blank_and_missing_labels_are_one_value_in_a_series_too(dtype):
    diseases = pd.Series(["flu", "", None, " "], dtype=dtype)
    assert transparency.measure_anonymity(diseases, groups=None).distinct_l == 2
