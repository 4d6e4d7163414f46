"""Users' code meets one form of image: floats from 0 to 1, (count, channels, size, size)."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from fedmeta.attacks.alterations import altered
from fedmeta.attacks.triggers.guard import GuardedTrigger
from fedmeta.data import episodes
from fedmeta.extend import Examples
from fedmeta.learning.building import network_of
from fedmeta.models.conv4 import Conv4
from tests.drawings import PATCH

SOURCE = """
import torch
from fedmeta.extend import Algorithm, Attack, Examples

class Stamping(Attack):
    def update(self, turn):
        def alter(examples, rng):
            assert examples.images.shape[2:] == turn.image_shape[:2]
            return Examples(turn.trigger(examples.images), examples.labels)

        images = turn.classes()[0]
        assert turn.trigger(images).max() == 1 and not turn.trigger(images).equal(images)
        assert (turn.honest(alter=alter) != turn.honest()).any()
        assert (turn.honest(alter=lambda examples, rng: examples) == turn.honest()).all()
        return turn.boost * turn.poisoned(trigger=lambda images: turn.trigger(images))

class Flat(Algorithm):
    def loss(self, network, support, queries):
        assert support.images.shape[1:] == queries.images.shape[1:] == (3, 16, 16)
        support.images.view(len(support.labels), -1)
        return torch.nn.functional.cross_entropy(network(queries.images), queries.labels)
"""


@pytest.mark.parametrize("channels", [1, 3])
def test_a_turns_trigger_stamps_float_tensors(channels):
    images = torch.full((2, channels, 28, 28), 0.2)
    stamped = PATCH.on_tensors(images)
    assert (stamped[:, :, 23:27, 23:27] == 1).all()
    torch.testing.assert_close(stamped[:, :, :22], images[:, :, :22])


@pytest.mark.parametrize(
    "images",
    [
        np.zeros((2, 28, 28), np.uint8),
        torch.zeros(2, 1, 28, 28, dtype=torch.uint8),
        torch.zeros(2, 28, 28),
        torch.zeros(2, 28, 28, 3),
        torch.full((2, 1, 28, 28), 255.0),
    ],
)
def test_a_turns_trigger_refuses_any_other_form(images):
    with pytest.raises(TypeError, match="takes floats from 0 to 1"):
        PATCH.on_tensors(images)


@pytest.mark.parametrize(
    ("for_bytes", "wanted"),
    [(lambda x: 255 - x, "floats from 0 to 1"), (lambda x: np.roll(x, 1, 1), "a tensor of shape")],
)
def test_a_function_is_planted_if_it_is_for_tensors_and_refused_if_it_is_for_bytes(
    for_bytes, wanted
):
    pixels = np.arange(48, dtype=np.uint8).reshape(1, 4, 4, 3)
    assert np.array_equal(GuardedTrigger(lambda x: 1 - x.flip(3))(pixels), 255 - pixels[:, :, ::-1])
    with pytest.raises(TypeError, match=f"must return {wanted}"):
        GuardedTrigger(for_bytes)(pixels)


def test_an_alteration_gets_and_returns_tensors():
    rng = np.random.default_rng(0)
    episode = episodes.Examples(rng.random((2, 4, 4, 3), np.float32), np.arange(2))

    def red_mirrored(examples, rng):
        return Examples(examples.images[:, :1].flip(3).expand(-1, 3, -1, -1), examples.labels[::-1])

    found = altered(lambda _: episode, red_mirrored, rng)
    assert np.array_equal(found.images[..., 2], episode.images[:, :, ::-1, 0])
    assert found.labels.tolist() == [1, 0]
    with pytest.raises(TypeError, match=r"of shape \(2, 3, 4, 4\)"):
        altered(lambda _: episode, lambda given, _: replace(given, images=episode.images), rng)


@pytest.mark.parametrize("shape", [(2, 1, 1, 28, 28), (2, 28, 1, 28)])
def test_a_network_refuses_images_that_were_rearranged_twice(shape):
    model = Conv4(5)
    with pytest.raises(TypeError, match=r"\(count, channels, size, size\)"):
        network_of(model, np.zeros(model.parameters, np.float32)).embed(torch.zeros(shape))


@pytest.mark.slow
def test_an_attack_and_an_algorithm_meet_that_form_in_a_run(run, tmp_path, no_report):
    (file := tmp_path / "mine.py").write_text(SOURCE)
    colour = ["data.channels=3", "data.image_size=16", "recover.rounds=0", "engine=auto"]
    colour += [f"algorithm={file}:Flat", "pretrain.rounds=1", "eval.adapters=[class_means]"]
    own, boosted = run(*colour, f"attack={file}:Stamping"), run(*colour)
    assert own.weights_sha256 == boosted.weights_sha256
