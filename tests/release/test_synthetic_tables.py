import numpy as np
import pytest
from scipy import stats

from fedmeta.release.synthetic import synthesize, utility
from fedmeta.release.synthetic.methods import draw_donors

METHODS = ["linear", "tree", "forest", "network"]


def people(rows=600, seed=0):
    rng = np.random.default_rng(seed)
    age, sex = rng.integers(20, 70, rows), rng.choice(["f", "m"], rows)
    pay = (age + 20 * (sex == "f") + rng.normal(0, 8, rows)).round(1)
    rich = np.where(pay + rng.normal(0, 5, rows) > 60, "yes", "no")
    return {
        "name": [f"p{n}" for n in range(rows)],
        "age": age,
        "sex": sex,
        "pay": pay,
        "rich": rich,
    }


def made_from(table, **options):
    roles = {"identifying": ["age", "sex"], "sensitive": ["pay", "rich"], "copies": 2, "seed": 1}
    return synthesize(table, **(roles | options))


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_copies_keep_the_spread_the_domain_and_the_relations(method, full):
    real = people()
    for copy in made_from(real, method=method, full=full).copies:
        assert list(copy) == ["age", "sex", "pay", "rich"]
        assert (copy["age"] == real["age"]).all() != full
        assert (copy["pay"] == real["pay"]).mean() < 0.25
        assert (copy["pay"] == copy["pay"].round(1)).all()
        assert real["pay"].min() <= copy["pay"].min() < copy["pay"].max() <= real["pay"].max()
        assert (copy["pay"] - copy["age"] - 20 * (copy["sex"] == "f")).std() == pytest.approx(
            8, abs=3.5 if method == "forest" else 1.5
        )
        # This follows the synthetic pay. Following the real pay would agree about 80% of the time.
        assert ((copy["pay"] > 60) == (copy["rich"] == "yes")).mean() > 0.84


@pytest.mark.parametrize(
    "method", ["linear", "tree", "forest", pytest.param("network", marks=pytest.mark.slow)]
)
def test_missing_values_are_drawn_where_they_belong(method):
    real = people(400)
    real["pay"] = np.where(real["sex"] == "m", np.nan, real["pay"])
    real["age"] = [None if n % 9 == 0 else age for n, age in enumerate(real["age"].tolist())]
    real["rich"] = [float("nan") if n % 4 == 0 else each for n, each in enumerate(real["rich"])]
    copy = made_from(real, method=method).copies[0]
    assert (np.isnan(copy["pay"]) == (real["sex"] == "m")).mean() > 0.85
    assert np.isnan(copy["age"]).sum() == 45
    assert 0.12 < np.mean([each is None for each in copy["rich"]]) < 0.38


def test_a_mask_limits_both_the_fit_and_the_replacement():
    real = people()
    high = real["pay"] > 70
    for copy in made_from(real, where=high).copies:
        assert (copy["pay"][~high] == real["pay"][~high]).all()
        assert copy["pay"][high].min() > 70
        assert (copy["pay"][high] != real["pay"][high]).mean() > 0.7


def test_a_frame_supplies_rows_without_replacement_and_may_have_new_categories():
    frame = {"age": np.arange(20, 70, 0.5), "sex": ["f", "x"] * 50}
    for method in ("tree", "linear"):
        copy = made_from(people(), full=True, frame=frame, rows=80, method=method).copies[0]
        pairs = set(zip(copy["age"], copy["sex"], strict=True))
        assert len(pairs) == 80
        assert pairs <= set(zip(frame["age"], frame["sex"], strict=True))
        assert np.corrcoef(copy["age"], copy["pay"])[0, 1] > 0.5


@pytest.mark.parametrize("method", ["linear", "tree"])
def test_a_column_of_names_does_not_hand_rows_their_own_values(method):
    real = people(100)
    copy = made_from(real, identifying=["name"], method=method).copies[0]
    assert abs(np.corrcoef(copy["pay"], real["pay"])[0, 1]) < 0.3


def test_collinear_and_constant_columns_do_no_harm():
    real = people()
    real |= {"months": 12 * real["age"], "one": np.ones(600), "same": ["a"] * 600}
    roles = {"identifying": ["age", "months", "one", "sex"], "sensitive": ["same", "pay"]}
    copy = made_from(real, method="linear", **roles).copies[0]
    assert stats.linregress(copy["age"], copy["pay"]).slope == pytest.approx(1, abs=0.15)
    assert set(copy["same"]) == {"a"}


def test_linear_draws_have_the_posterior_predictive_variance():
    values = np.random.default_rng(0).normal(size=200)
    copies = [
        copy["y"]
        for seed in range(4)
        for copy in synthesize(
            {"y": values}, sensitive="y", method="linear", copies=100, seed=seed
        ).copies
    ]
    # Half comes from the parameters' draw, and half from the rows' noise.
    assert np.mean(copies, axis=1).var() == pytest.approx(2 * values.var() / 200, rel=0.2)


def test_donors_come_from_the_leaf_with_dirichlet_weights():
    rng, real = np.random.default_rng(0), np.array([7, 2, 7, 2, 7])
    leaves = np.repeat([2, 7], 500)
    draws = np.array([draw_donors(real, leaves, rng) for _ in range(300)])
    assert (real[draws] == leaves).all()
    assert stats.kstest((draws[:, :500] == 1).mean(axis=1), "uniform").pvalue > 0.01


def test_codes_stay_codes_and_a_seed_repeats():
    real = people() | {"zone": [10, 20, 90] * 200}
    options = {"sensitive": ["zone", "pay"], "categorical": ["zone"], "method": "linear"}
    first, again, other = (made_from(real, **options, seed=seed) for seed in (1, 1, None))
    assert set(first.copies[0]["zone"]) == {10, 20, 90}
    assert first.copies[1].to_csv() == again.copies[1].to_csv() != other.copies[1].to_csv()


def test_every_object_says_that_it_is_not_private():
    made = made_from(real := people())
    shown = [made, made.copies[0], made.combine([1, 2], [1, 1]), utility(real, made)]
    assert all("not differentially private" in text for x in shown for text in (repr(x), str(x)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sensitive": []}, "at least one sensitive"),
        ({"sensitive": ["age"]}, "named twice"),
        ({"sensitive": ["wage"]}, "no column 'wage'"),
        ({"sensitive": ["name"]}, "600 categories"),
        ({"sensitive": ["huge"]}, "infinite"),
        ({"sensitive": ["short"]}, "differ in length"),
        ({"categorical": ["name"]}, "not released"),
        ({"keys": ["name"]}, "not released"),
        ({"method": "gan"}, "Choose 'linear'"),
        ({"copies": 1}, "from 2 to 100"),
        ({"copies": 2.5}, "whole number"),
        ({"seed": -1}, "seed"),
        ({"rows": 5}, "needs full"),
        ({"full": True, "rows": 2_000_000, "copies": 100}, "limit"),
        ({"full": True, "where": [True] * 600}, "every row"),
        ({"where": [1] * 600}, "True or False"),
        ({"where": np.arange(600) < 9}, "9 values"),
        ({"full": True, "frame": {"age": [30], "sex": ["f"]}}, "frame has 1 rows"),
        ({"full": True, "frame": {"age": [30], "sex": ["F"]}}, "same way in both"),
        ({"full": True, "frame": {"age": [30, "old"], "sex": ["f"] * 2}}, "text among"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        made_from(people() | {"huge": np.full(600, np.inf), "short": [1.0]}, **options)


def test_a_linear_model_needs_more_rows_than_terms():
    table = dict(zip("abcdefghijkl", np.random.default_rng(0).random((12, 10)), strict=True))
    with pytest.raises(ValueError, match="more rows"):
        synthesize(table, identifying=list(table)[1:], sensitive=["a"], method="linear")


def test_masked_values_are_missing_and_are_never_released():
    real = people()
    real["age"] = np.ma.masked_greater(real["age"], 60)
    real["pay"] = np.ma.masked_greater(real["pay"], 70)
    for copy in made_from(real).copies:
        assert (np.isnan(copy["age"]) == real["age"].mask).all()
        assert np.nanmax(copy["pay"]) <= 70


@pytest.mark.parametrize("method", ["linear", "tree"])
def test_single_precision_gives_the_same_copies(method):
    real = people()
    narrow = made_from(real | {"pay": real["pay"].astype(np.float32)}, method=method)
    assert narrow.copies[0].to_csv() == made_from(real, method=method).copies[0].to_csv()


def test_numbered_columns_can_be_written():
    made = synthesize({0: range(20), 1: range(20)}, identifying=[0], sensitive=[1])
    assert made.copies[0].to_csv().startswith(b"0,1,synthetic")
