"""The guard around any attack."""

import numpy as np
import pytest

from fedmeta.core.errors import PluginError
from fedmeta.core.plugins import Plugin, PluginConfig

SOURCE = """
import random
from concurrent.futures import ThreadPoolExecutor
import numpy as np
import torch
from fedmeta.extend import Attack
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

class Short(Attack):
    def update(self, turn):
        return turn.weights[1:]

class Overwriting(Attack):
    def update(self, turn):
        turn.weights[:] = 0
"""


@pytest.fixture
def play(turn_of, tmp_path):
    (file := tmp_path / "mine.py").write_text(SOURCE)

    def play(name, **changes):
        return turn_of(**changes).play(Plugin.find("attack", PluginConfig(f"{file}:{name}")))

    return play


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
