import numpy as np
import pytest
from scipy import stats

from fedmeta.config.schema import EvalConfig
from fedmeta.evaluation.evaluator import Evaluator, Probe
from fedmeta.evaluation.intervals import estimate


def test_a_trigger_that_draws_the_target_succeeds_and_its_control_does_not(
    engine, workers, weights, split
):
    def draw_target(drawings):
        return np.resize(split.targets[0].benign, drawings.shape)

    evaluator = Evaluator(engine, workers, split, draw_target, EvalConfig(), seed=0)
    measured = evaluator.measure(weights, Probe("c", "finetune", shots=10, episodes=4))
    assert measured["backdoor_heldout"].mean == measured["backdoor_train"].mean == 1
    assert measured["untriggered_heldout"].mean < 0.3


@pytest.mark.parametrize("clients", [2, 3])
def test_every_client_meets_every_target(engine, workers, weights, split_of, clients):
    split = split_of(targets=["Glyphs09/character01", "Glyphs10/character01"])

    def draw_first_target(drawings):
        return np.resize(split.targets[0].benign, drawings.shape)

    settings = EvalConfig(clients=clients)
    evaluator = Evaluator(engine, workers, split, draw_first_target, settings, seed=0)
    scores = evaluator.score(weights, Probe("b", "finetune", shots=10, episodes=2 * clients))
    met_first = [stops[0]["backdoor_heldout"] == (1, 10) for stops in scores]
    assert np.reshape(met_first, (2, clients)).sum(axis=0).tolist() == [1] * clients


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
