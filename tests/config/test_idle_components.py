"""A new run is refused if its attack or its defence would do nothing."""

from dataclasses import asdict

import numpy as np
import pytest

from fedmeta.config.checks import check_new_run
from fedmeta.config.compose import restore
from fedmeta.config.schema import Config
from fedmeta.config.sections import AttackConfig, DefenseConfig, FederationConfig
from fedmeta.core.errors import ConfigError
from fedmeta.federation.defenses.base import DEFENSES, Updates
from fedmeta.reports.verdict import judge


def alie(clients, **settings):
    attack = AttackConfig(name="alie", **settings)
    return Config(federation=FederationConfig(clients=clients), attack=attack)


@pytest.mark.parametrize(
    "config",
    [alie(4), alie(51), alie(10, attackers=2), alie(11, attackers=3, per_round=2)],
)
def test_alie_is_refused_where_its_default_shift_is_zero(config):
    with pytest.raises(ConfigError, match=r"attacks nothing .* Set attack\.z"):
        check_new_run(config, [])


def test_alie_runs_with_a_shift_of_its_own_or_enough_attackers():
    check_new_run(alie(4, z=1.0), [])
    check_new_run(alie(11, attackers=2), [])
    check_new_run(alie(11, attackers=3, per_round=2, stay=True), [])


def test_a_stored_run_of_an_idle_attack_opens_and_its_report_says_so():
    config = restore(asdict(alie(4)))
    rows = [{"model": "poisoned", "adapter": "finetune", "case": "b", "shots": 10}]
    assert config.attack.z is None
    assert "attacks nothing" in judge(config, rows).findings[-1]


@pytest.mark.parametrize("clients", [1, 2, 3])
@pytest.mark.parametrize("name", ["median", "foolsgold", "geometric_median", "clip", "clip_noise"])
def test_a_defence_is_refused_just_where_it_is_the_mean(name, clients):
    federation, attack = FederationConfig(per_round=clients), AttackConfig(name="none")
    config = Config(federation=federation, attack=attack, defense=DefenseConfig(name=name))
    changes = np.float32([[50, 1, 0], [1, 1, 0.2], [1, 0.9, 0.3]])[:clients]
    given = {"changes": changes, "clients": range(clients), "examples": [1] * clients}
    given |= {"weights": np.ones(3), "rng": np.random.default_rng(0), "memory": {}}
    updates = Updates(**given, round_number=1, server_update=None)
    too_few = (name, clients) == ("foolsgold", 1)
    if too_few or np.allclose(DEFENSES[name]().aggregate(updates).change, changes.mean(0)):
        with pytest.raises(ConfigError, match=f"defense={name} defends nothing"):
            check_new_run(config, [])
    else:
        check_new_run(config, [])
