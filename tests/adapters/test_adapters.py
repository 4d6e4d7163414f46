from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import spatial, special

from fedmeta.adapters.base import ADAPTERS, Adapter, nearest_mean
from fedmeta.adapters.fine_pruning import FinePruning
from fedmeta.adapters.guard import GuardedAdapter
from fedmeta.adapters.local import Support
from fedmeta.adapters.noisy import gated, gated_loss
from fedmeta.adapters.tuning import Tuning
from fedmeta.config.sections import EvalConfig
from fedmeta.evaluation.trials import Trials
from fedmeta.learning.building import weights_of
from fedmeta.learning.choice import create_engine
from fedmeta.learning.packing import Snapshot

TUNED = [name for name, adapter in ADAPTERS.items() if issubclass(adapter, Tuning)]


def rng():
    return np.random.default_rng(5)


@pytest.fixture
def trial(split):
    return Trials(split, np.copy, 5, 4).meta_test(rng())


def configured(name, **changes):
    return replace(ADAPTERS[name].configured(EvalConfig()), **changes)


@pytest.fixture
def adapt(engine, weights, trial):
    def adapt(name, engine=engine, stops=(), **changes):
        adapter, start = (
            GuardedAdapter.of(configured(name, **changes)),
            Snapshot(engine.model, weights),
        )
        stages = adapter.adapt(engine, start, trial.support, rng(), stops)
        return stages if stops else next(stages)

    return adapt


@pytest.fixture
def support(engine, trial):
    def support():
        made = Support(*trial.support.batch())
        made.rng, made.fresh = rng(), lambda: engine.fresh(rng())
        return made

    return support


@pytest.mark.parametrize("name", TUNED)
def test_an_adapter_learns_on_a_copy_and_answers_each_query_alone(name, adapt, weights, trial):
    before, queries = weights.copy(), trial.queries["accuracy"].images
    predictor = adapt(name)
    assert np.array_equal(weights, before)
    assert np.mean(predictor.scores(trial.support.images).argmax(1) == trial.support.labels) >= 0.9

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
        return np.log(special.softmax(logits, axis=1).reshape(-1, 5, 4).sum(axis=2))

    for predictor, expected in [
        (adapt("matching", steps=0), attention(1)),
        (adapt("noisy_matching", steps=0, frozen_steps=0, keep=1), attention(10)),
        (adapt("prototypical", steps=0), -cdist(asked, means, "sqeuclidean")),
        (adapt("attention", scale=3), attention(3)),
        (adapt("sanitize"), 25 * (1 - cdist(asked, means, "cosine"))),
    ]:
        np.testing.assert_allclose(predictor.scores(queries), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", TUNED)
def test_noise_keeps_delta_of_the_weights_and_scratch_none(name, engine, weights, support):
    starts = [configured(name).start(engine.network(w), support()) for w in (weights, weights + 1)]
    a, b = (weights_of(engine.model, each) for each in starts)
    kept = 0 if name == "scratch" else 0.3 if name.startswith("noisy") else 1
    np.testing.assert_allclose(b - a, kept, atol=1e-6)


def test_the_frozen_phase_moves_the_gates_and_not_the_weights(engine, weights, support):
    images, labels = support()
    before, after = (
        configured("noisy_matching", keep=1, frozen_steps=n, rate=0.05).start(
            engine.network(weights), support()
        )
        for n in (0, 20)
    )
    assert np.array_equal(weights_of(engine.model, after), weights)
    features, everyone = after.embed(images), torch.arange(20)
    assert gated_loss(after, features, labels, everyone) < gated_loss(
        before, features, labels, everyone
    )
    assert 0 <= after.gates.min() < after.gates.max() == 1


def test_gated_attention_is_the_papers():
    labels, chosen = torch.tensor([0, 2, 1, 0, 2, 0, 3, 1]), torch.tensor([6, 0, 3, 3, 7])
    head, features = torch.nn.Module(), torch.tensor(rng().random((8, 12)))
    head.gates = torch.nn.Parameter(torch.tensor(rng().random((4, 12))))
    head.scales = torch.nn.Parameter(torch.tensor([1.0, 4, 7, 10]))
    queries = head.gates[labels] * features[chosen, None]
    logits = head.scales[labels] * torch.cosine_similarity(queries, features, dim=2)
    torch.testing.assert_close(gated(head, features[chosen], features, labels), logits)

    itself = (chosen[:, None] == torch.arange(8)) & (labels != 3)  # class 3 has one image
    attention = logits.masked_fill(itself, -torch.inf).softmax(1)
    expected = -(attention * (labels[chosen, None] == labels)).sum(1).log().mean()
    torch.testing.assert_close(gated_loss(head, features, labels, chosen), expected)


@pytest.mark.parametrize("name", ["finetune", "noisy_matching"])
def test_stopping_on_the_way_gives_the_answers_of_shorter_runs(name, adapt, trial):
    stops, queries = [0, 3, 14], trial.queries["accuracy"].images
    for steps, predictor in zip(stops, adapt(name, stops=stops), strict=True):
        assert np.array_equal(predictor.scores(queries), adapt(name, steps=steps).scores(queries))


def test_pruning_takes_the_least_active_channels_for_good(prepare, engine, weights, split, support):
    def scales(flat):
        return engine.model.tensors(flat)["embedding.3.norm.weight"]

    scales(weights)[:] = 1.5 ** np.random.default_rng(0).permutation(64).astype(float) ** 0.5
    by_activity = np.argsort(scales(weights))
    counts = []
    for drop in (0, 0.1, 1):
        pruned = prepare(FinePruning(accuracy_drop=drop), weights, split.clients[0].classes)
        counts.append(int((scales(pruned) == 0).sum()))
    assert counts[0] < counts[1] < counts[2] == 63
    assert np.flatnonzero(scales(pruned))[0] in by_activity[-3:]
    FinePruning(steps=3).adapt(network := engine.network(pruned), support())
    tuned = weights_of(engine.model, network)
    assert not np.array_equal(tuned, pruned)
    assert (scales(tuned) == 0).sum() == 63


@pytest.mark.parametrize("transductive", [False, True])
def test_class_means_answer_the_same_without_a_module(engine, weights, trial, transductive):
    class Spelt(Adapter):
        name = None

        def adapt(self, network, support):
            return nearest_mean(network, support)

    queries, start = trial.queries["accuracy"].images, Snapshot(engine.model, weights)
    direct, built = (
        next(GuardedAdapter.of(each).adapt(engine, start, trial.support, rng()))
        for each in (ADAPTERS["class_means"](), Spelt())
    )
    expected = built.scores(queries, transductive=transductive)
    assert direct.scores(queries, transductive=transductive) == pytest.approx(expected, abs=1e-5)
