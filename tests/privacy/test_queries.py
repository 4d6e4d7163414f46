import json
import math
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedmeta.core import extras
from fedmeta.core.errors import ConfigError
from fedmeta.privacy import Exponential, PrivacyError, integer_samplers, queries, samplers

AGES = np.array([23.25, 31, 31, 45, 52, 67.5, -4, 250])
EDGES = [0, 31, 65, 100]
TRUTH = {"count": 4, "mean": 43.71875, "histogram": [2, 4, 2], "maximum": 100, "median": 31}
PAIRS = [(name, each) for name, kinds in queries.MECHANISMS.items() for each in kinds]


def prepare(name, mechanism, values=AGES, **changes):
    settings = {"epsilon": 1, "mechanism": mechanism, "delta": 1e-6 * (mechanism == "gaussian")}
    if name == "count":
        return queries.count(np.greater(values, 40), **settings | changes)
    public = {"edges": EDGES} if name == "histogram" else {"bounds": (0, 100)}
    return getattr(queries, name)(values, **settings | public | changes)


@pytest.mark.parametrize(("name", "mechanism"), PAIRS)
def test_with_no_privacy_the_answer_is_the_truth(name, mechanism):
    answer = prepare(name, mechanism, epsilon=1e300).answer()
    assert answer["value"] == pytest.approx(TRUTH[name], abs=1e-7)
    assert answer["hardened"] == (mechanism != "smooth")
    assert ("at_risk" in answer) == (mechanism == "laplace")


@pytest.mark.parametrize(("name", "mechanism"), PAIRS)
@pytest.mark.parametrize("epsilon", [1e-310, 1])
def test_only_the_value_depends_on_the_data(name, mechanism, epsilon):
    one, other = (prepare(name, mechanism, data, epsilon=epsilon) for data in (AGES, AGES / 7))
    first, second = one.answer(), other.answer()
    assert json.loads(json.dumps(first, allow_nan=False)) == first
    assert 0 <= np.min(first["value"]) <= np.max(first["value"]) <= 100
    # A mean's error follows from its noisy count, which a test below holds to ε.
    drawn = ["value", "present", "sensitivity", "expected_error", "margin"]
    hidden = dict.fromkeys(drawn if name == "mean" else ["value"])
    assert first | hidden == second | hidden
    assert repr(one) == repr(other)


@pytest.mark.parametrize("name", ["count", "mean", "histogram"])
@pytest.mark.parametrize("mechanism", queries.MECHANISMS["count"])
def test_the_noise_has_the_size_that_the_answer_states(name, mechanism):
    query = prepare(name, mechanism, np.tile(AGES, 100))
    truth = np.multiply(TRUTH[name], 1 if name == "mean" else 100)
    answers = [query.answer() for _ in range(200 if name == "histogram" else 600)]
    errors = np.abs([each["value"] - truth for each in answers])
    assert errors.mean() == pytest.approx(answers[0]["expected_error"], rel=0.35)
    assert (errors <= answers[0]["margin"]).mean() > 0.88


def test_sensitivities_are_for_replacing_a_row():
    def sensitivity(name, mechanism="laplace"):
        known = {"complete": True} if name == "mean" else {}
        return prepare(name, mechanism, **known).answer()["sensitivity"]

    assert [sensitivity(name) for name in ("count", "mean", "histogram", "maximum")] == [
        1,
        12.5,
        2,
        100,
    ]
    assert sensitivity("histogram", "gaussian") == math.sqrt(2)


def test_a_staircase_histogram_gives_each_count_half_of_epsilon(monkeypatch):
    used = []
    monkeypatch.setattr(
        integer_samplers, "staircase", lambda epsilon, *_: used.append(epsilon) or 0
    )
    prepare("histogram", "staircase").answer()
    assert len(used) == 3
    assert all(0.4999 < each <= 0.5 for each in used)


rows = st.floats(-1e300, 1e300) | st.floats(1e15, 1e15 + 4) | st.integers(0, 5) | st.none()


@given(
    st.sampled_from(["mean", "maximum", "histogram"]),
    st.lists(rows, max_size=20),
    rows,
    rows,
    st.sampled_from([(0.1, 0.3), (1e15, 1e15 + 1), (-1e300, 1e300), (0, 5e-324)]),
)
def test_no_row_moves_what_is_noised_by_more_than_the_scale_allows(name, rest, one, other, bounds):
    calls, public = [], {} if name == "histogram" else {"bounds": bounds}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(samplers, "add_laplace", lambda *call: calls.append(call) or call[0])
        for row in (one, other):
            prepare(name, "laplace", [*rest, row], epsilon=0.5, **public).answer()
    (first, scale), (second, same_scale) = calls
    assert scale == same_scale
    assert sum(abs(a - b) for a, b in zip(first, second, strict=True)) <= scale / 2


@given(st.sampled_from(["median", "maximum"]), st.lists(st.integers(-1, 5), max_size=9), rows, rows)
def test_no_row_moves_a_rank_score_by_more_than_one(name, rest, one, other):
    scores = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Exponential, "select", lambda _, given: scores.append(given) or 0)
        for row in (one, other):
            prepare(name, "exponential", [*rest, row], bounds=(0, 4)).answer()
    assert np.abs(scores[0] - scores[1]).max() <= 1
    assert scores[0].max() == 0


def test_the_rest_bin_takes_what_is_missing_or_unlisted():
    def counts(values, **bins):
        return queries.histogram(values, epsilon=1e6, **bins).answer()["value"]

    assert counts(["a", "b", "a", None, "z"], categories=["a", "b", "c"], rest=True) == [2, 1, 0, 2]
    assert counts(np.array([3, 1, 3]), categories=np.array([1, 3])) == [1, 2]
    assert counts([0, 1, 2, math.nan], edges=[0, 1, 2], rest=True) == [1, 2, 1]
    with pytest.raises(PrivacyError, match="in no category"):
        counts(["a", "z"], categories=["a"])


@pytest.mark.parametrize(("name", "mechanism"), [each for each in PAIRS if each[0] != "count"])
def test_a_query_keeps_the_data_as_it_was_when_prepared(name, mechanism):
    values = AGES.copy()
    query = prepare(name, mechanism, values, epsilon=1e300)
    values[:] = math.nan
    assert query.answer()["value"] == pytest.approx(TRUTH[name], abs=1e-7)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("mean", {"values": [1, math.nan], "complete": True}, "NaN"),
        ("mean", {"values": [1, math.inf]}, "NaN"),
        ("mean", {"values": [1, None], "complete": True}, "NaN"),
        ("mean", {"values": ["1"]}, "real numbers"),
        ("mean", {"values": [10**400]}, "fit in a float"),
        ("mean", {"values": []}, "empty"),
        ("mean", {"values": [[1, 2]]}, "flat"),
        ("mean", {"bounds": (1, 1)}, "bounds must"),
        ("mean", {"bounds": (-1e308, 1e308)}, "bounds must"),
        ("mean", {"bounds": (0, math.nan)}, "upper bound"),
        ("mean", {"bounds": None}, "pair"),
        ("mean", {"bounds": "01"}, "lower bound"),
        ("mean", {"epsilon": "1"}, "epsilon must"),
        ("mean", {"delta": 1e-6}, "uses no delta"),
        ("mean", {"delta": math.nan}, "delta must"),
        ("histogram", {"edges": [0, 0, 1]}, "rise"),
        ("histogram", {"edges": [0]}, "number of bins"),
        ("histogram", {"edges": 10}, "flat"),
        ("histogram", {"edges": np.arange(20_000)}, "number of bins"),
        ("histogram", {"edges": None}, "either"),
        ("histogram", {"edges": None, "categories": ["a", "a"]}, "once"),
        ("histogram", {"edges": None, "categories": "ab"}, "flat"),
        ("median", {}, "mechanism must be one of exponential, smooth"),
    ],
)
def test_bad_input_is_refused_before_any_noise(name, changes, message):
    with pytest.raises(PrivacyError, match=message):
        prepare(name, "laplace", **changes)


def test_a_count_takes_only_flags_and_gaussian_needs_a_delta():
    with pytest.raises(PrivacyError, match="flags must"):
        queries.count([0, 2], epsilon=1)
    with pytest.raises(PrivacyError, match="needs a delta"):
        queries.count([0, 1], epsilon=1, mechanism="gaussian")


def test_without_opendp_a_query_is_refused_when_it_is_prepared(monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda _: None)
    with pytest.raises(ConfigError, match=r"\[privacy\]"):
        prepare("mean", "laplace")
    assert 0 <= prepare("mean", "staircase").answer()["value"] <= 100


def test_importing_loads_nothing_heavy_and_a_fork_draws_its_own_noise():
    code = """
import os, sys
from fedmeta.privacy import Laplace, Staircase
assert not {"opendp", "matplotlib", "torch", "flwr"} & set(sys.modules)
draw = lambda: [kind(epsilon=1, sensitivity=1).release(0) for kind in (Laplace, Staircase)]
draw()
assert "sklearn" not in sys.modules
if child := os.fork():
    os.waitpid(child, 0)
print(*draw())
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert len(set(done.stdout.split())) == 4, done.stderr
