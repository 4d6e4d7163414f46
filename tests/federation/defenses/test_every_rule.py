"""What must hold for all of the server's rules."""

import subprocess
import sys

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from fedmeta.config.compose import compose_run
from fedmeta.core.errors import ConfigError
from fedmeta.experiment.plugins import Plugins
from fedmeta.experiment.strategy import create_defense
from fedmeta.federation.defenses.base import DEFENSES, is_robust

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
RULES = [name for name, kind in DEFENSES.items() if is_robust(kind)]
every_rule = pytest.mark.parametrize("name", RULES)
LARGEST = float(np.finfo(np.float32).max)


def honest(clients=12, size=200):
    return np.random.default_rng(0).normal(0.5, 1, (clients, size))


@every_rule
def test_zero_updates_change_nothing(decide, name):
    assert not decide(name, np.zeros((7, 5))).change.any()


@every_rule
@pytest.mark.parametrize("size", [1e-30, 1, 1e30, LARGEST])
def test_identical_updates_give_that_update(decide, name, size):
    row = np.float32(size * np.array([1, -0.3, 0.7]))
    decision = decide(name, [row] * 7, server=row, noise=0)
    if name == "foolsgold":  # to which they are sybils
        assert (decision.change.any(), decision.rejected) == (False, list(range(7)))
    else:
        assert decision.change == pytest.approx(row, rel=1e-6, abs=0)


@pytest.mark.parametrize("name", [each for each in RULES if each != "rlr"])
@pytest.mark.parametrize("size", [0, 1e30, -LARGEST])
def test_two_wild_updates_leave_the_change_as_short_as_an_honest_one(decide, name, size):
    rows, memory = honest(), {}
    rows[[0, 7]] = size
    for _ in range(2):
        decision = decide(name, rows, attackers=2, memory=memory)
        assert np.linalg.norm(decision.change) < np.linalg.norm(honest(), axis=1).max()
    if size < 0 and name in ("krum", "multi_krum", "foolsgold", "flame"):
        assert {0, 7} <= set(decision.rejected)


def test_rlr_bounds_no_norm(decide):
    assert decide("rlr", [[1, 1], [1, 1], [2998, -3002]]).change.tolist() == pytest.approx(
        [1000, 1000]
    )


def test_foolsgold_does_not_stop_a_lone_boosted_update(decide):
    decision = decide("foolsgold", np.diag([1, 1, 3000]))
    assert (decision.change[2], decision.rejected) == (pytest.approx(1000), [])


@every_rule
def test_the_rejected_have_no_part_in_the_change(decide, name):
    # Each client has a parameter of its own, which only its update can move.
    rows = np.hstack([honest(), np.eye(12)])
    rows[[3, 4], :200] = -honest()[3]
    decision = decide(name, rows, attackers=2, noise=0)
    unused = np.flatnonzero(decision.change[200:] == 0).tolist()
    if name in ("median", "trimmed_mean"):
        assert not decision.rejected
    elif name == "bulyan":
        assert len(decision.rejected) == 4
    else:
        assert list(decision.rejected) == unused
    assert all(type(row) is int for row in decision.rejected)


@every_rule
def test_the_bits_do_not_depend_on_the_thread_count(decide, name):
    rows, results = honest(size=30_000), set()
    rows[5] = rows[2]
    for threads in (1, 3):
        with threadpool_limits(threads):
            decision = decide(name, rows)
        results.add((decision.change.tobytes(), tuple(decision.rejected)))
    assert len(results) == 1


@pytest.mark.parametrize(
    ("name", "settings", "least"),
    [
        ("trimmed_mean", {"attackers": 2}, 5),
        ("krum", {"attackers": 0}, 3),
        ("krum", {}, 5),
        ("multi_krum", {"attackers": 3, "select": 4}, 9),
        ("multi_krum", {"select": 8}, 8),
        ("bulyan", {}, 7),
        ("bulyan", {"attackers": 3}, 15),
        ("foolsgold", {}, 2),
        ("flame", {}, 2),
        ("rlr", {"attackers": 2}, 3),
        ("rlr", {"threshold": 5}, 5),
        ("alignins", {}, 3),
    ],
)
def test_too_small_a_round_is_refused_with_the_count_needed(
    rule, updates_of, name, settings, least
):
    defense = rule(name, **settings)
    defense.check(least)
    assert np.isfinite(defense.aggregate(updates_of(honest(least))).change).all()
    for clients in (1, least - 1):
        with pytest.raises(ValueError, match=f"needs {least} or more clients.* not {clients}"):
            defense.check(clients)


@pytest.mark.parametrize("name", ["clip", "clip_noise", "median", "geometric_median", "fltrust"])
def test_the_other_rules_take_a_single_update(rule, decide, name):
    rule(name).check(1)
    assert decide(name, [[3, 4]], server=[5, 0], noise=0).change == pytest.approx([3, 4])


@every_rule
def test_each_rule_is_an_option(name):
    config = compose_run([f"defense={name}", "federation.clients=12"]).config
    assert (config.defense.name, config.has_robust_rule) == (name, True)
    create_defense(config, Plugins()).check(12)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("defense=clip defense.norm=0", "defense.norm=0.0 must be from"),
        ("defense=clip defense.norm=nan", "defense.norm=nan must be from"),
        ("defense=flame defense.noise=-1", "defense.noise=-1.0 must be from"),
        ("defense=multi_krum defense.select=0", "defense.select=0 must be from"),
        ("defense=foolsgold defense.confidence=0", "defense.confidence=0.0 must be from"),
        ("defense=median aggregation=secure", "sees only their sum"),
        ("defense=median dp=seeded", "would void its guarantee"),
    ],
)
def test_impossible_settings_are_refused(arguments, cause):
    with pytest.raises(ConfigError, match=cause):
        compose_run(arguments.split())


def test_the_contract_loads_neither_flower_nor_scipy():
    code = "import sys, fedmeta.federation.defenses.base; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"flwr", "scipy", "torch"} & set(loaded)
