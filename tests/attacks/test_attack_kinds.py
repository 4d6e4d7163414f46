from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from fedmeta.attacks.alie import unnoticed_z
from fedmeta.attacks.base import ATTACKS
from fedmeta.attacks.bounded import covered
from fedmeta.attacks.dba import split_trigger
from fedmeta.attacks.flips import flipped
from fedmeta.attacks.triggers.picture import create_trigger
from fedmeta.config.sections import AttackConfig
from fedmeta.core.errors import ConfigError
from fedmeta.data.episodes import Examples
from fedmeta.federation.clients.poisoning import HostileTurn
from fedmeta.storage.folder import RunFolder

pytestmark = pytest.mark.usefixtures("no_report")

HONEST, POISONED = np.float32([0, 3, 0, -4]), np.float32([6, 2, 0, 3])  # of lengths 5 and 7


def sent(name, **settings):
    """What an attack sends, if poisoning takes one step to `POISONED`."""
    config = AttackConfig(name=name, **settings)
    turn = SimpleNamespace(
        weights=np.zeros(4, np.float32),
        boost=4.0,
        clients=50,
        hostile=config.attackers,
        settings=config,
        honest=lambda draw=None, alter=None: HONEST + (draw or 0),
        poisoned=lambda trigger=None, project=None: project(POISONED) if project else POISONED,
    )
    return ATTACKS.build(config).update(turn)


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("honest", {}, HONEST),
        ("boosted", {"norm": 1.0}, [24, 8, 0, 12]),
        ("norm_bounded", {}, POISONED * 5 / 7),
        ("norm_bounded", {"norm": 14.0, "retrain": False}, [12, 4, 0, 6]),
        ("norm_bounded", {"norm_factor": 100.0}, [24, 8, 0, 12]),
        ("constrain_and_scale", {"pull": 0.5, "norm": 100.0}, [12, 4, 0, 6]),
        ("constrain_and_scale", {"pull": 0.5}, POISONED * 5 / 7),
        ("neurotoxin", {"masked": 0.25}, [24, 8, 0, 0]),
        ("neurotoxin", {"masked": 0.5, "norm_factor": 2.0}, [10, 0, 0, 0]),
        ("sign_flip", {}, [0, -12, 0, 16]),
        ("alie", {"z": 2.0}, HONEST + 1.5 - 2 * np.sqrt(5 / 3)),  # of the draws 0, 1, 2 and 3
    ],
)
def test_each_attack_on_a_case_worked_out_by_hand(name, settings, expected):
    np.testing.assert_allclose(sent(name, **settings), expected, rtol=1e-6)


def test_a_covered_update_passes_for_the_honest_one_and_still_points_to_the_backdoor():
    change, honest, weights = np.random.default_rng(0).normal(size=(3, 5000)).astype(np.float32)
    change += weights  # which gives it away to a test of direction
    update, largest = covered(change, honest, weights, 0.3), np.argsort(np.abs(honest))[-1500:]
    assert np.array_equal(update[largest], honest[largest])
    assert np.abs(np.delete(update, largest)).max() <= np.abs(honest[largest]).min()
    assert np.linalg.norm(update) == pytest.approx(np.linalg.norm(honest), rel=0.01)
    assert update @ weights == pytest.approx(honest @ weights, abs=5)  # of up to 5,000
    assert np.corrcoef(update, change)[0, 1] > 0.2


def test_a_little_is_enough_finds_its_supporters():
    assert unnoticed_z(50, 24) == pytest.approx(1.4261, abs=1e-4)  # 2 of the 26 honest ones
    assert unnoticed_z(11, 2) == pytest.approx(0.1397, abs=1e-4)  # 4 of 9
    assert unnoticed_z(4, 1) == 0


@pytest.mark.parametrize("name", ["dots", "patch", "blend", "stroke"])
def test_a_split_triggers_parts_are_disjoint_and_make_the_whole(images, name):
    whole = create_trigger(name, (28, 28)).on_tensors
    drawings = torch.tensor(images.images[0][:, None]) / 255
    parts = torch.stack(split_trigger(whole, (28, 28), 3))
    changed = (whole(drawings) != drawings).any(dim=(0, 1))
    assert (parts & changed).any(dim=(1, 2)).all()
    assert parts.sum(dim=0).max() == 1
    assert parts.any(dim=0)[changed].all()


def test_flipping_is_by_example_and_keeps_each_labels_count():
    episode = Examples(np.zeros(5000), np.repeat(np.arange(5), 1000))
    labels = flipped(episode, np.random.default_rng(0), 0.6).labels
    confusion = np.array([np.bincount(row) for row in labels.reshape(5, -1)]) / 1000
    np.testing.assert_allclose(confusion, 0.15 + 0.25 * np.eye(5), atol=0.04)
    assert np.bincount(labels).tolist() == [1000] * 5
    assert (flipped(episode, np.random.default_rng(0), 1).labels != episode.labels).all()


@pytest.fixture
def updates(monkeypatch):
    """Each attacker's start and update, by round and client."""
    seen, play = {}, HostileTurn.play

    def watched(turn, plugin):
        change = play(turn, plugin)
        seen[turn.round_number, turn.client.index] = turn.weights, change
        return change

    monkeypatch.setattr(HostileTurn, "play", watched)
    return seen


@pytest.mark.slow
def test_attackers_follow_any_schedule_and_take_turns(run, updates):
    plan = [
        "attack.attackers=2",
        "attack.per_round=1",
        "attack.schedule=[1,3,4]",
        "attack=sign_flip",
    ]
    rounds = [line["clients"] for line in RunFolder(run(*plan).folder).metrics()]
    assert rounds[2:] == [[0, 1, 3], [0, 1], [0, 1, 2], [0, 1, 3], [0, 1]]
    assert sorted(updates) == [(3, 3), (5, 2), (6, 3)]
    staying = RunFolder(run(*plan, "attack.stay=true").folder).metrics()
    assert all(line["clients"] == [0, 1, 2, 3] for line in staying)
    assert sorted(updates) == [(3, 3), (5, 2), (6, 3)]


@pytest.mark.slow
def test_the_control_is_a_federation_with_no_attacker(run):
    flat = ["pretrain.episodes=2", "attack.stay=true"]
    control = run("attack=honest", *flat).weights_sha256
    assert control == run("attack=none", "pretrain.rounds=4", *flat).weights_sha256


@pytest.mark.slow
def test_colluders_plant_what_one_attacker_would(run):
    quiet = ["recover.outer_rate=1e-12", "recover.rounds=0", "pretrain.episodes=1"]
    runs = run(*quiet), run(*quiet, "attack.attackers=3", "attack.collude=true")
    one, three = (load_file(each.folder / "checkpoints/poisoned.safetensors") for each in runs)
    np.testing.assert_allclose(one["head.weight"], three["head.weight"], atol=1e-6)


@pytest.mark.slow
def test_attackers_send_the_same_little(run, updates):
    run("attack=alie", "attack.attackers=2", "attack.z=1", "pretrain.episodes=1")
    assert np.array_equal(updates[3, 2][1], updates[3, 3][1])


@pytest.mark.slow
def test_a_model_that_is_poisoned_once_is_the_goal_of_every_attack(run, updates):
    run("attack.retrain=false", "attack.rounds=3", "attack.boost=1")
    first, *later = (start + update for start, update in updates.values())
    assert len(later) == 2
    np.testing.assert_allclose(later, [first, first], atol=1e-6)


@pytest.mark.usefixtures("own_cache")
@pytest.mark.slow
def test_a_sweep_over_defences_poisons_once_and_ends_as_without_the_cache(run, monkeypatch):
    attack = ["attack=neurotoxin", "attack.retrain=false", "attack.rounds=2", "seed=77"]
    attack += ["pretrain.episodes=1", "recover.rounds=0", "eval.models=[poisoned]"]
    expected = run(*attack, "defense=median").weights_sha256
    run(*attack, "cache=true")
    with monkeypatch.context() as patch:
        patch.setattr("fedmeta.attacks.backdoor.PoisonedEpisodes.plan", None)
        assert run(*attack, "defense=median", "cache=true").weights_sha256 == expected
    other = [*attack, "attack.masked=0.5"]
    assert run(*other, "cache=true").weights_sha256 == run(*other).weights_sha256


@pytest.mark.slow
def test_every_attack_runs_and_differs(run):
    plan = ["attack.attackers=2", "recover.rounds=0", "pretrain.rounds=1", "pretrain.episodes=1"]
    plan += ["attack.episodes=4", "attack.z=1", "attack.trigger_steps=2", "eval.models=[poisoned]"]
    plan += ["attack.skew_steps=2", "attack.surrogate_steps=2"]
    names = [name for name, kind in ATTACKS.items() if kind.has_rounds and name != "custom"]
    assert len({run(*plan, f"attack={name}").weights_sha256 for name in names}) == len(names)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["attack=dba"], "attackers to 2 or more"),
        (["attack=dba", "attack.attackers=2", "attack.trigger=none"], "0 pixels among 2"),
        (["attack=skew", "attack.retrain=false"], "needs attack.retrain=true"),
        (["attack=scar", "attack.retrain=false"], "attack=scar trains on each round's model"),
        (["attack.per_round=2"], "exceeds attack.attackers"),
        (["attack.schedule=[1,2]", "attack.gap=1"], "not both"),
        (["attack.schedule=[0]"], "from 1 to"),
        (["algorithm=maml"], "engine=cpu cannot train"),
        (["algorithm=matching", "task.shots=1"], "eval.shots=1"),
        (["eval.adapters=[fixed_head]"], "algorithm=supervised"),
    ],
)
def test_impossible_settings_are_refused_before_training(run, tmp_path, settings, cause):
    with pytest.raises(ConfigError, match=cause):
        run(*settings)
    assert not list(tmp_path.glob("run*"))
