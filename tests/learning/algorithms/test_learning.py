from dataclasses import replace

import numpy as np
import pytest

from fedmeta.adapters.base import ADAPTERS
from fedmeta.adapters.guard import GuardedAdapter
from fedmeta.core.randomness import stream
from fedmeta.data.episodes import CleanEpisodes, Examples, LabelledDraws, halves
from fedmeta.evaluation.evaluator import Evaluator, Probe
from fedmeta.evaluation.settings import EvalSettings
from fedmeta.evaluation.trials import META_TEST
from fedmeta.learning.algorithms.base import ALGORITHMS, LocalTraining
from fedmeta.learning.algorithms.reptile_matching import ReptileMatching
from fedmeta.learning.algorithms.reptile_muon import ReptileMuon
from fedmeta.learning.choice import create_engine
from fedmeta.learning.settings import AlgorithmConfig
from fedmeta.learning.state import ReptileConfig, ReptileState
from fedmeta.models.conv4 import Conv4


def adapted(name, engine, weights, support):
    adapter = GuardedAdapter.of(ADAPTERS[name]())
    return next(adapter.adapt(engine, adapter.start(engine.model, weights), support, stream(0)))


def trained(name, engine, workers, sample, settings):
    state = ReptileState.starting_from(
        engine.model.initialize(stream(0)), settings, ALGORITHMS[name].moments
    )
    options = {"engine": engine, "workers": workers, "settings": settings, "sample": sample}
    local = LocalTraining(**options, episode_rng=lambda n: stream(0, n))
    assert (
        sum(ALGORITHMS.build(AlgorithmConfig(name=name)).train_round(state, local))
        == settings.episodes
    )
    return state.weights


def test_a_supervised_head_learns_the_federations_labels(split, workers):
    engine, data = create_engine("cpu", Conv4(5, classes=40)), split.clients[0]
    labels, settings = [31, 7, 22, 0, 39], ReptileConfig(episodes=40, outer_rate=1.0)
    weights = trained(
        "supervised", engine, workers, LabelledDraws(data.classes[:5], labels, 50), settings
    )
    support, heldout = (Examples.of_classes(part[:5]) for part in (data.classes, data.heldout))

    def accuracy(classes, queries):
        known = Examples(support.images, support.labels, classes)
        predictor = adapted("fixed_head", engine, weights, known)
        return np.mean(predictor.scores(queries.images).argmax(1) == queries.labels)

    assert accuracy(labels, support) == 1
    assert accuracy(np.roll(labels, 1).tolist(), support) == 0
    assert accuracy(labels, heldout) > 0.44  # three standard errors above chance


@pytest.mark.parametrize(
    ("name", "adapter"), [("prototypical", "prototypes"), ("matching", "attention")]
)
def test_metric_learning_improves_on_unseen_classes(engine, split, workers, name, adapter):
    sample, settings = (
        CleanEpisodes(split.clients[0].classes, 5, 4),
        ReptileConfig(200, 2, outer_rate=1.0),
    )

    def accuracy(weights):
        shares = []
        for episode in range(40):
            support, queries = halves(CleanEpisodes(split.meta_test, 5, 3)(stream(1, episode)))
            predictor = adapted(adapter, engine, weights, support)
            shares.append(np.mean(predictor.scores(queries.images).argmax(1) == queries.labels))
        return np.mean(shares)

    before = accuracy(engine.model.initialize(stream(0)))
    assert accuracy(trained(name, engine, workers, sample, settings)) > before + 0.1


@pytest.mark.parametrize(
    "kind", [ReptileMatching, pytest.param(ReptileMuon, marks=pytest.mark.slow)]
)
def test_reptile_with_a_matching_loss_learns_from_a_few_characters(engine, split, workers, kind):
    few, trainer = (
        replace(split.clients[0], classes=split.clients[0].classes[:12]),
        kind(),
    )
    settings = ReptileConfig(20, 1, inner_steps=5, batch_size=40, inner_rate=0.003, outer_rate=1.0)
    sample = trainer.episode_sampler(few, engine.model, 1, settings.batch_size)
    evaluator = Evaluator(engine, workers, split, np.copy, EvalSettings(), seed=0)
    start, end = (
        evaluator.measure(
            weights, Probe(META_TEST, GuardedAdapter.of(ADAPTERS[trainer.default_adapter]()), 1, 30)
        )["accuracy"]
        for weights in (
            engine.model.initialize(stream(0)),
            trained(trainer.name, engine, workers, sample, settings),
        )
    )
    assert end.low > start.high + 0.1
