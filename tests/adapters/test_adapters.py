from dataclasses import replace

import numpy as np
import pytest
from scipy import spatial, special

from fedmeta.adapters.base import ADAPTERS
from fedmeta.adapters.fine_pruning import FinePruning
from fedmeta.adapters.tuning import Tuning
from fedmeta.attacks.triggers.marks import Dots
from fedmeta.config.schema import EvalConfig
from fedmeta.evaluation.trials import Trials
from fedmeta.learning.choice import create_engine

TUNED = [name for name, adapter in ADAPTERS.items() if issubclass(adapter, Tuning)]


def rng():
    return np.random.default_rng(5)


@pytest.fixture
def trial(split):
    return Trials(split, Dots(), 5, 4).meta_test(rng())


@pytest.fixture
def adapt(engine, weights, trial):
    def adapt(name, engine=engine, weights=weights, **changes):
        adapter = replace(ADAPTERS[name].configured(EvalConfig()), **changes)
        return adapter.adapt(engine, weights, trial.support, rng())

    return adapt


@pytest.mark.parametrize("name", TUNED)
def test_an_adapter_learns_on_a_copy_and_answers_each_query_alone(name, adapt, weights, trial):
    before, queries = weights.copy(), trial.queries["accuracy"].images
    predictor = adapt(name)
    assert np.array_equal(weights, before)
    assert np.mean(predictor.predict(trial.support.images) == trial.support.labels) >= 0.9

    together = predictor.scores(queries)
    np.testing.assert_allclose(predictor.scores(queries[:1]), together[:1], rtol=1e-5, atol=1e-5)
    assert np.abs(predictor.scores(queries, transductive=True) - together).max() > 1e-3


@pytest.mark.parametrize("name", TUNED)
def test_engines_adapt_alike(name, adapt, engine, trial):
    ours, theirs = (
        adapt(name, each, steps=2, rate=1e-5).scores(trial.support.images)
        for each in (engine, create_engine("reference", engine.model))
    )
    np.testing.assert_allclose(ours, theirs, rtol=2e-3, atol=2e-3)


def test_the_rules_follow_their_formulas(adapt, engine, weights, trial):
    support, queries = trial.support, trial.queries["accuracy"].images
    features = engine.embed(weights, np.concatenate([support.images, queries]), 20)
    known, asked = features[:20], features[20:]
    means, cdist = known.reshape(5, 4, -1).mean(axis=1), spatial.distance.cdist

    def attention(scale):
        logits = scale * (1 - cdist(asked, known, "cosine"))
        return special.softmax(logits, axis=1).reshape(-1, 5, 4).sum(axis=2)

    for predictor, expected in [
        (adapt("matching", steps=0), attention(1)),
        (adapt("noisy_matching", steps=0, frozen_steps=0, keep=1), attention(10)),
        (adapt("prototypical", steps=0), -cdist(asked, means, "sqeuclidean")),
        (adapt("sanitize"), 1 - cdist(asked, means, "cosine")),
    ]:
        np.testing.assert_allclose(predictor.scores(queries), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", TUNED)
def test_noise_keeps_delta_of_the_weights_and_scratch_none(name, adapt, weights):
    a, b = (adapt(name, weights=w, steps=0).weights for w in (weights, weights + 1))
    kept = 0 if name == "scratch" else 0.3 if name.startswith("noisy") else 1
    np.testing.assert_allclose(b - a, kept, atol=1e-6)


def test_the_frozen_phase_moves_the_gates_and_not_the_weights(adapt, weights, trial):
    before, after = (adapt("noisy_matching", steps=0, keep=1, frozen_steps=n) for n in (0, 20))
    assert np.array_equal(after.weights, weights)
    truth = np.arange(20), trial.support.labels
    assert after.scores(trial.support.images)[truth].mean() > (
        before.scores(trial.support.images)[truth].mean()
    )


@pytest.mark.parametrize("name", ["finetune", "noisy_matching"])
def test_stopping_on_the_way_gives_the_models_of_shorter_runs(name, adapt, engine, weights, trial):
    adapter, stops = ADAPTERS[name].configured(EvalConfig()), [0, 3, 14]
    series = adapter.trace(engine, weights, trial.support, rng(), stops)
    for steps, predictor in zip(stops, series, strict=True):
        assert np.array_equal(predictor.weights, adapt(name, steps=steps).weights)


def test_pruning_takes_the_least_active_channels_for_good(adapt, engine, weights, split):
    def scales(flat):
        return engine.model.tensors(flat)["embedding.3.norm.weight"]

    scales(weights)[:] = 1.5 ** np.random.default_rng(0).permutation(64).astype(float) ** 0.5
    by_activity = np.argsort(scales(weights))
    counts = []
    for drop in (0, 0.1, 1):
        pruning = FinePruning(accuracy_drop=drop)
        pruned = pruning.prepare(engine, weights, split.clients[0].classes, rng())
        counts.append(int((scales(pruned) == 0).sum()))
    assert counts[0] < counts[1] < counts[2] == 63
    assert np.flatnonzero(scales(pruned))[0] in by_activity[-3:]
    assert (scales(adapt("fine_pruning", weights=pruned, steps=3).weights) == 0).sum() == 63
