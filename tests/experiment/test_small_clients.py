"""Reptile with a matching loss, momentum and an attack on the embedding, in whole runs."""

import numpy as np
import pytest

from fedmeta.attacks.base import ATTACKS
from fedmeta.config.compose import compose_run
from fedmeta.core.errors import ConfigError
from fedmeta.federation.defenses.base import DEFENSES

SMALL = ["algorithm=reptile_matching", "aggregation.momentum=0.5", "attack.aim=embedding"]
SMALL += ["data.deal_reserved=true", "eval.adapters=[class_means]", "eval.ways=8", "task.shots=1"]
SMALL += [
    "pretrain.episodes=1",
    "attack.episodes=2",
    "attack.trigger_steps=2",
    "attack.skew_steps=2",
]


@pytest.mark.slow
def test_workers_and_the_cache_change_nothing(run, own_cache):
    first = run(*SMALL, "workers=1")
    assert run(*SMALL, "workers=2", "cache=true").summary == first.summary
    assert run(*SMALL, "cache=true").summary == first.summary
    assert run(*SMALL, "aggregation.momentum=0", "cache=true").summary != first.summary


@pytest.mark.slow
def test_the_summary_has_the_boost_that_replaces_the_model(run):
    even = run(*SMALL, "data.deal_reserved=false", "aggregation.rate=2").summary["boosts"]
    assert even == [pytest.approx((3 * 4550 + 4500) / 4500 / 2)]
    assert run(*SMALL, "attack.boost=7").summary["boosts"] == [7]


@pytest.mark.slow
@pytest.mark.parametrize(
    "choice",
    [
        *(f"attack={name}" for name in ATTACKS if name != "custom"),
        *(f"defense={name}" for name in DEFENSES if name != "custom"),
        "dp=seeded dp.epsilon=8 dp.clip=1",
        "aggregation=secure",
        "engine=reference",
        "engine=batched",
        "algorithm=reptile_muon engine=batched",
    ],
)
def test_it_runs_with_every_attack_defence_and_engine(run, choice):
    eleven = ["federation.clients=11", "attack.attackers=2", "recover.rounds=0"]
    result = run(*SMALL, *eleven, *choice.split())
    assert np.isfinite([row["accuracy"] for row in result.results]).all()
    assert result.results[-1]["accuracy"] > 0


def test_an_adapter_with_a_head_cannot_have_more_ways_than_the_head():
    with pytest.raises(ConfigError, match=r"finetune uses a head with task\.ways=5.*eval\.ways=20"):
        compose_run(["eval.ways=20"])


def test_shots_are_bounded_by_the_data(run):
    assert run(*SMALL, "attack=none", "eval.shots=[12]").results[0]["shots"] == 12
    with pytest.raises(ConfigError, match="shots"):
        run(*SMALL, "eval.shots=[20]")
