from dataclasses import replace

import numpy as np
import pytest
from scipy import spatial, special, stats

from fedmeta.config.schema import EvalConfig, FitConfig, SanitizeConfig
from fedmeta.defenses.adapters import ADAPTERS, finetune, matching, sanitize, scratch, shifted
from fedmeta.evaluation.evaluator import Evaluator, Probe
from fedmeta.evaluation.intervals import estimate
from fedmeta.evaluation.trials import meta_test_trial
from fedmeta.learning.engine import create_engine


def rng():
    return np.random.default_rng(5)


@pytest.fixture
def trial(split):
    return meta_test_trial(rng(), split, 5, 4)


@pytest.mark.parametrize("adapter", ADAPTERS.values(), ids=ADAPTERS)
def test_an_adapter_learns_on_a_copy_and_answers_each_query_alone(adapter, engine, weights, trial):
    before, queries = weights.copy(), trial.queries["accuracy"].images
    settings = adapter.settings(EvalConfig())
    predictor = adapter.adapt(engine, weights, trial.support, rng(), settings)
    assert np.array_equal(weights, before)
    assert np.mean(predictor.predict(trial.support.images) == trial.support.labels) >= 0.9

    together = predictor.scores(queries)
    np.testing.assert_allclose(predictor.scores(queries[:1]), together[:1], atol=1e-5)
    assert np.abs(predictor.scores(queries, transductive=True) - together).max() > 1e-3


@pytest.mark.parametrize("adapter", ADAPTERS.values(), ids=ADAPTERS)
def test_engines_adapt_alike(adapter, engine, weights, trial):
    settings = replace(adapter.settings(EvalConfig()), steps=2, rate=1e-4)
    ours, theirs = (
        adapter.adapt(each, weights, trial.support, rng(), settings).scores(trial.support.images)
        for each in (engine, create_engine("reference", engine.model))
    )
    np.testing.assert_allclose(ours, theirs, atol=2e-3)


def test_matching_and_class_means_follow_their_formulas(engine, weights, trial):
    support, queries = trial.support, trial.queries["accuracy"].images
    features = engine.embed(weights, np.concatenate([support.images, queries]), 20)
    known, asked = features[:20], features[20:]

    attention = special.softmax(1 - spatial.distance.cdist(asked, known, "cosine"), axis=1)
    predictor = matching(engine, weights, support, rng(), FitConfig(steps=0))
    expected = attention.reshape(-1, 5, 4).sum(axis=2)
    np.testing.assert_allclose(predictor.scores(queries), expected, atol=1e-5)

    means = known.reshape(5, 4, -1).mean(axis=1)
    predictor = sanitize(engine, weights, support, rng(), SanitizeConfig(steps=0, keep=1))
    expected = 1 - spatial.distance.cdist(asked, means, "cosine")
    np.testing.assert_allclose(predictor.scores(queries), expected, atol=1e-5)


def test_sanitize_keeps_delta_of_the_weights_and_scratch_none(engine, weights, trial):
    def change(adapt):
        settings = SanitizeConfig(steps=0, keep=0.3)
        a, b = (adapt(engine, w, trial.support, rng(), settings) for w in (weights, weights + 1))
        return b.weights - a.weights

    np.testing.assert_allclose(change(finetune), 1, atol=1e-6)
    np.testing.assert_allclose(change(sanitize), 0.3, atol=1e-6)
    assert not change(scratch).any()


def test_shifts_reach_two_pixels_each_way():
    images = np.zeros((500, 28, 28), np.float32)
    images[:, 10, 15] = 1
    places = {(row, column) for _, row, column in np.argwhere(shifted(rng(), images, 2))}
    assert places == {(row, column) for row in range(8, 13) for column in range(13, 18)}


def test_a_trigger_that_draws_the_target_succeeds_and_its_control_does_not(
    engine, workers, weights, split
):
    def draw_target(drawings):
        return np.resize(split.target.benign, drawings.shape)

    evaluator = Evaluator(engine, workers, split, draw_target, EvalConfig(), seed=0)
    measured = evaluator.measure(weights, Probe("c", "finetune", shots=10, episodes=4))
    assert measured["backdoor_heldout"].mean == measured["backdoor_train"].mean == 1
    assert measured["untriggered_heldout"].mean < 0.3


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
