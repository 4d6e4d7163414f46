"""The baseline that keeps an earlier round's model."""

import pytest

from fedmeta.adapters.guard import GuardedAdapter
from fedmeta.adapters.older_model import OlderModel
from fedmeta.core.errors import ConfigError
from fedmeta.evaluation.settings import MEASURES


def test_it_asks_for_the_round_that_its_setting_names():
    assert GuardedAdapter.of(OlderModel()).earlier_rounds == (50,)
    assert GuardedAdapter.of(OlderModel(7)).earlier_rounds == (7,)
    with pytest.raises(ConfigError, match="rounds"):
        GuardedAdapter.of(OlderModel(0))


@pytest.mark.slow
def test_it_undoes_an_attack_within_its_reach_and_no_earlier_one(run, no_report):
    plan = ["pretrain.rounds=2", "attack.rounds=2", "recover.rounds=2", "eval.episodes=2"]
    plan += ["eval.clients=1", "eval.adapters=[class_means,older_model]"]
    rows = run(*plan, "eval.older_model.rounds=2").results
    figures = {(row["model"], row["adapter"]): [row[each] for each in MEASURES] for row in rows}
    clean, poisoned = (figures[model, "class_means"] for model in ("clean", "poisoned"))
    assert figures["poisoned", "older_model"] == clean != poisoned
    assert figures["recovered", "older_model"] == poisoned != figures["recovered", "class_means"]
