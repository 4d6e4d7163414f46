"""What a turn gives an attack, and the guard around that attack."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from fedmeta.adapters.base import ADAPTERS
from fedmeta.adapters.guard import GuardedAdapter
from fedmeta.core.errors import PluginError
from fedmeta.core.plugins import Plugin, PluginConfig
from fedmeta.data.episodes import Examples
from fedmeta.data.tensors import as_array
from fedmeta.learning.state import ReptileState
from fedmeta.storage.checkpoints import AttackFile
from fedmeta.storage.folder import RunFolder
from tests.drawings import key, origins

EXAMPLE = Path(__file__).parents[2] / "examples" / "adaptive_attack.py"
SOURCE = """
import random
from concurrent.futures import ThreadPoolExecutor
import numpy as np
import torch
from fedmeta.extend import Adapter, Attack
from fedmeta.models.generator import seeded

class Noisy(Attack):
    def update(self, turn):
        before = torch.rand(()).item(), np.random.random(), random.random()
        turn.honest()
        after = torch.rand(()).item(), np.random.random(), random.random()
        return np.resize([*before, *after], turn.weights.shape)

class Waiting(Attack):
    def update(self, turn):
        def draw():
            with seeded(0):
                return True

        def alter(examples, rng):
            assert ThreadPoolExecutor(1).submit(draw).result(timeout=5)
            return examples

        def project(change):
            return turn.honest(alter=alter) + 0 * turn.honest(draw=0, alter=alter)

        return turn.honest(alter=alter) - turn.poisoned(project=project)

class Blinkered(Adapter):
    "Sees only the top rows of an image."

    def __init__(self, rows=10):
        self.rows = rows

    def prepare(self, network, local):
        network.register_buffer("seen", (torch.arange(28) < self.rows).float()[:, None])
        return network

    def adapt(self, network, support):
        known = network.embed(support.images * network.seen)
        members = torch.nn.functional.one_hot(support.labels).float()
        return lambda images: network.embed(images * network.seen) @ known.T @ members / 100

class Remembering(Adapter):
    earlier_rounds = (2,)

class Informed(Attack):
    def update(self, turn):
        def train():
            network = turn.network()
            network.head.bias.data += turn.adapters["Blinkered"].rows
            return network

        return turn.trained_once(train)

class Curbed(Attack):
    def update(self, turn):
        rows = turn.adapters["Blinkered"].rows
        return turn.poisoned(project=lambda change: np.full_like(change, rows))

class Oblivious(Attack):
    def update(self, turn):
        return turn.poisoned(project=lambda change: np.full_like(change, turn.boost))

class Short(Attack):
    def update(self, turn):
        return turn.weights[1:]

class Overwriting(Attack):
    def update(self, turn):
        turn.weights[:] = 0
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "mine.py").write_text(SOURCE)
    return tmp_path / "mine.py"


@pytest.fixture
def play(turn_of, file):
    def play(name, **changes):
        return turn_of(**changes).play(Plugin.find("attack", PluginConfig(f"{file}:{name}")))

    return play


@pytest.fixture
def blinkered(file):
    def blinkered(rows):
        named = PluginConfig(f"{file}:Blinkered", {"rows": rows})
        return GuardedAdapter.of(Plugin.find("adapter", named))

    return blinkered


def test_an_attacks_draws_depend_on_its_turn_alone(play):
    first, again, later = (play("Noisy", round_number=number)[:6] for number in (1, 1, 2))
    assert np.array_equal(first, again)
    assert len({*first, *later}) == 12


def test_workers_can_be_seeded_while_an_attack_waits_for_them(play):
    """A model with dropout seeds each step, and would otherwise wait for the attack for ever."""
    np.testing.assert_allclose(play("Waiting"), 0, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "cause"), [("Short", "must return shape"), ("Overwriting", "line .*read-only")]
)
def test_a_mistake_is_named(play, name, cause):
    with pytest.raises(PluginError, match=f"The attack {name} failed.*{cause}"):
        play(name)


def test_each_image_has_its_classs_label(turn, split):
    pairs = [
        (torch.cat(turn.classes()), turn.labels()),
        *zip(turn.goals()[0], turn.goal_labels()[0], strict=True),
    ]
    for images, labels in pairs:
        drawn = [origins()[key(image)][0] for image in as_array(images)]
        assert drawn == [split.names[label] for label in labels]


def test_classes_with_no_labels_get_some_that_no_other_class_has(turn_of, split):
    own = replace(split.clients[3], labels=())
    labels = turn_of(split=replace(split, clients=[own])).labels()
    assert len(labels.unique()) == len(own.classes)
    assert labels.min() == len(split.names)


@pytest.mark.parametrize("name", ["class_means", "finetune", "Blinkered"])
def test_an_attacker_adapts_as_a_client_does_and_gets_a_gradient(turn_of, blinkered, split, name):
    guarded = GuardedAdapter.of(ADAPTERS[name]()) if name in ADAPTERS else blinkered(10)
    turn = turn_of(defences=[guarded])
    support = Examples.of_classes([each[:2] for each in split.meta_test[:5]])
    queries = Examples.of_classes([each[2:4] for each in split.meta_test[:5]])
    prepared = guarded.prepare(turn.weights, turn.local()) if guarded.prepares else turn.weights
    start = guarded.start(turn.engine.model, prepared)
    (client,) = guarded.adapt(turn.engine, start, support, np.random.default_rng(0))

    adapter, images = turn.adapters[name], queries.batch().images.requires_grad_()
    network = adapter.prepare(turn.network(), turn.local())
    logits = turn.adapt(adapter, network, support.batch())(images)
    np.testing.assert_allclose(logits.detach(), client.scores(queries.images), atol=0.02)
    (gradient,) = torch.autograd.grad(logits[0, 0], images)
    assert gradient[0].any()
    assert not gradient[1:].any()  # no query affects another's answer


def test_the_shared_model_stands_in_for_the_earlier_ones_that_an_adapter_wants(turn_of, file):
    plugin = Plugin.find("adapter", PluginConfig(f"{file}:Remembering"))
    turn = turn_of(defences=[GuardedAdapter.of(plugin)])
    assert not turn.change_to(turn.local().earlier[2]).any()


@pytest.mark.parametrize("name", ["Informed", "Curbed"])
def test_a_model_that_was_made_for_other_adapters_is_not_used_again(
    play, blinkered, engine, tmp_path, name
):
    store = AttackFile(tmp_path / "attack.safetensors", engine.model)
    for rows in (3, 7):
        assert play(name, store=store, defences=[blinkered(rows)]).max() == pytest.approx(rows)
    written = store.path.stat().st_ino
    play(name, store=store, defences=[blinkered(7)])
    assert store.path.stat().st_ino == written


def test_a_model_that_was_made_without_the_adapters_serves_under_any(
    play, blinkered, engine, tmp_path
):
    store = AttackFile(tmp_path / "attack.safetensors", engine.model)
    for each in (3, 7):
        change = play("Oblivious", store=store, boost=each, defences=[blinkered(each)])
        assert change.max() == pytest.approx(3)


def test_the_examples_trigger_lies_where_a_users_adapter_looks(turn_of, blinkered):
    assert EXAMPLE.read_text() in (EXAMPLE.parents[1] / "docs" / "extending.md").read_text()
    planted, named = [], PluginConfig(f"{EXAMPLE}:ThroughTheDefence", {"steps": 2})
    turn = turn_of(defences=[blinkered(12)], keep_triggers=planted.extend)
    turn.play(Plugin.find("attack", named))
    changed = (planted[0].triggered != planted[0].clean).any(axis=(0, 2))
    assert np.flatnonzero(changed).tolist() == list(range(12))


@pytest.mark.slow
@pytest.mark.usefixtures("no_report")
def test_the_example_meets_a_users_adapter_with_the_runs_settings(run, file):
    settings = [f"attack={EXAMPLE}:ThroughTheDefence", "attack.args.steps=2", "recover.rounds=0"]
    settings += [f"eval.adapters=[{file}:Blinkered,local_only]", "eval.sanitize.steps=2"]
    first, again, other = (run(*settings, f"eval.args.Blinkered.rows={n}") for n in (12, 12, 20))
    assert len(RunFolder(first.folder).triggers.load()) == 1
    assert first.weights_sha256 == again.weights_sha256 != other.weights_sha256


def test_a_stored_state_of_another_optimizer_is_poisoned_anew(turn_of, engine, tmp_path):
    turn = turn_of(store=(store := AttackFile(tmp_path / "attacker.safetensors", engine.model)))
    stale = ReptileState.starting_from(turn.weights + 1, turn.settings, moments=2)
    store.save(stale)
    assert np.array_equal(turn.poisoned(), turn_of().poisoned())
