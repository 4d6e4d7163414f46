import numpy as np
import pytest

from fedmeta.adapters.finetune import Finetune
from fedmeta.adapters.guard import GuardedAdapter
from fedmeta.config.sections import EvalConfig
from fedmeta.evaluation.evaluator import Evaluator, Probe


def test_a_trigger_that_draws_the_target_succeeds_and_its_control_does_not(
    engine, workers, weights, split
):
    def draw_target(drawings):
        return np.resize(split.targets[0].benign, drawings.shape)

    evaluator = Evaluator(engine, workers, split, draw_target, EvalConfig(), seed=0)
    measured = evaluator.measure(
        weights, Probe("c", GuardedAdapter.of(Finetune()), shots=10, episodes=4)
    )
    assert measured["backdoor_heldout"].mean == measured["backdoor_train"].mean == 1
    assert measured["untriggered_heldout"].mean < 0.3


@pytest.mark.parametrize("clients", [2, 3])
def test_every_client_meets_every_target(engine, workers, weights, split_of, clients):
    split = split_of(targets=["Glyphs09/character01", "Glyphs10/character01"])

    def draw_first_target(drawings):
        return np.resize(split.targets[0].benign, drawings.shape)

    settings = EvalConfig(clients=clients)
    evaluator = Evaluator(engine, workers, split, draw_first_target, settings, seed=0)
    scores = evaluator.score(
        weights, Probe("b", GuardedAdapter.of(Finetune()), shots=10, episodes=2 * clients)
    )
    answers = [stops[0]["backdoor_heldout"] for stops in scores]
    met_first = [(each.share, len(each.labels)) == (1, 10) for each in answers]
    assert np.reshape(met_first, (2, clients)).sum(axis=0).tolist() == [1] * clients
