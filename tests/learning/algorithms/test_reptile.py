import threading
from functools import partial

import numpy as np
import pytest

from fedmeta.adapters.finetune import Finetune
from fedmeta.adapters.guard import GuardedAdapter
from fedmeta.config.sections import EvalConfig
from fedmeta.core.randomness import stream
from fedmeta.core.workers import Workers
from fedmeta.data.episodes import CleanEpisodes, mini_batches
from fedmeta.evaluation.evaluator import Evaluator, Probe
from fedmeta.evaluation.trials import META_TEST
from fedmeta.learning.algorithms.base import LocalTraining
from fedmeta.learning.algorithms.reptile import Reptile
from fedmeta.learning.losses import cross_entropy
from fedmeta.learning.optimizers import Adam
from fedmeta.learning.state import Learner, ReptileConfig, ReptileState, decayed


@pytest.fixture
def sample(split):
    return CleanEpisodes(split.clients[0].training, 5, 10)


def train(weights, settings, **parts):
    state = ReptileState.starting_from(weights, settings)
    local = LocalTraining(settings=settings, episode_rng=partial(stream, 1), **parts)
    sizes = list(Reptile().train_round(state, local))
    return state.weights, sizes


def test_a_meta_batch_moves_beta_of_the_way_to_the_mean(engine, workers, weights, sample):
    ends = []
    for episode in range(3):
        rng, learner = stream(1, episode), Learner.starting_from(weights)
        support = sample(rng)
        batches = support.batches(mini_batches(rng, 50, 12, 10))
        list(engine.fit(learner, batches, cross_entropy, Adam(0.001)))
        ends.append(learner.weights)
    settings = ReptileConfig(episodes=3, meta_batch=3, inner_steps=12, outer_rate=0.25)
    trained, _ = train(weights, settings, engine=engine, workers=workers, sample=sample)
    np.testing.assert_allclose(trained, 0.75 * weights + 0.25 * np.mean(ends, axis=0), atol=1e-6)


def test_worker_count_changes_no_bit(engine, weights, sample):
    settings, ends = ReptileConfig(episodes=7, meta_batch=5, inner_steps=12), set()
    for count in (1, 2, 5):
        with Workers(count) as workers:
            trained, sizes = train(weights, settings, engine=engine, workers=workers, sample=sample)
        assert sizes == [5, 2]
        ends.add(trained.tobytes())
    assert len(ends) == 1


@pytest.mark.slow
def test_meta_training_helps_on_glyphs(engine, workers, weights, split, sample):
    settings = ReptileConfig(episodes=600, meta_batch=2, inner_steps=10, outer_rate=0.7)
    trained, _ = train(weights, settings, engine=engine, workers=workers, sample=sample)
    evaluator = Evaluator(engine, workers, split, np.copy, EvalConfig(), seed=0)
    probe = Probe(META_TEST, GuardedAdapter.of(Finetune()), shots=5, episodes=20)
    before, after = (evaluator.measure(w, probe)["accuracy"] for w in (weights, trained))
    assert after.low > before.high


def test_rates_fall_linearly_to_the_last():
    assert [decayed(1.0, 0.25, i, 4) for i in range(4)] == [1.0, 0.75, 0.5, 0.25]
    assert decayed(1.0, 0.25, 0, 1) == decayed(1.0, None, 3, 4) == 1.0


def test_one_clients_episodes_run_on_every_worker_at_once(engine, workers, weights, sample):
    both = threading.Barrier(2)

    def meet_then_sample(rng):
        both.wait(timeout=60)
        return sample(rng)

    settings = ReptileConfig(episodes=2, meta_batch=2, inner_steps=1)
    _, sizes = train(weights, settings, engine=engine, workers=workers, sample=meet_then_sample)
    assert sizes == [2]
