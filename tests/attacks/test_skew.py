"""The attack that is aimed at the sanitizer."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from fedmeta.attacks.base import Turn
from fedmeta.attacks.searches.aims import Aims, repeatable, units
from fedmeta.attacks.searches.skew import Material, learn_map, skewed_network
from fedmeta.attacks.triggers.custom import TensorTrigger
from fedmeta.attacks.triggers.marks import Patch
from fedmeta.core.errors import RunError
from fedmeta.data.augment import ORIENTATIONS, oriented
from fedmeta.data.episodes import to_floats
from fedmeta.learning.network import as_tensor, network_of
from fedmeta.models.conv4 import Conv4


def tensor(images, orientation=0):
    return as_tensor(oriented(to_floats(images), orientation))


@pytest.fixture
def turn(engine, weights, split):
    ((target, sources),) = split.pairings
    victims = np.concatenate([each.attacker for each in sources])
    given = {
        "network": lambda: network_of(engine.model, weights).eval(),
        "classes": lambda: [tensor(each) for each in split.clients[3].classes[:12]],
        "goals": lambda: [(tensor(victims), tensor(target.attacker))],
        "trigger": TensorTrigger(Patch()),
        "drawings": True,
        "rng": np.random.default_rng(0),
    }
    turn = Turn(**dict.fromkeys(Turn.__dataclass_fields__) | given)
    with repeatable(turn):
        yield turn


@pytest.mark.slow
def test_the_map_helps_the_backdoor_on_unseen_images_in_every_orientation(turn, split):
    network = Aims.of(turn).network
    skew = learn_map(Material.of(turn), network)
    triggered = Patch()(np.concatenate([each.heldout for each in split.backdoor]))
    strangers = np.stack([each[0] for each in split.meta_test[:60]])

    def lead(change, orientation):
        queries, target, others = (
            change(units(network, tensor(each, orientation)))
            for each in (triggered, split.targets[0].benign, strangers)
        )
        return (queries @ target.T).mean() - (queries @ others.T).mean()

    assert all(lead(skew, each) > lead(lambda same: same, each) for each in range(ORIENTATIONS))


@pytest.mark.slow
def test_the_skew_shows_on_images_with_no_trigger_by_its_share(turn, split):
    images = tensor(np.stack([each[0] for each in split.meta_test[:60]]))
    with torch.no_grad():
        honest = units(turn.network(), images)
    moved = [
        (units(skewed_network(turn, share, 80), images) - honest).square().sum(1).mean()
        for share in (0, 1)
    ]
    assert moved[1] > 1.5 * moved[0]


@pytest.mark.slow
def test_it_takes_photographs_and_several_targets_of_one_image_each(turn):
    model = Conv4(2, image_size=9, channels=3, drawings=False)
    weights = model.initialize(turn.rng)
    photos = replace(
        turn,
        drawings=False,
        network=lambda: network_of(model, weights).eval(),
        classes=lambda: [torch.rand(1, 3, 9, 9)] * 2,
        goals=lambda: [(torch.rand(1, 3, 9, 9), torch.rand(1, 3, 9, 9)) for _ in range(2)],
    )
    trained, shared = (
        torch.nn.utils.parameters_to_vector(each.embedding.parameters())
        for each in (skewed_network(photos, 0.5, 3), photos.network())
    )
    assert trained.isfinite().all()
    assert (trained != shared).float().mean() > 0.1


@pytest.mark.slow
def test_a_run_is_the_same_on_any_number_of_workers(run):
    short = ["attack=skew", "attack.skew_steps=3", "recover.rounds=0"]
    first, second = (run(*short, "cache=false", f"workers={count}") for count in (1, 2))
    assert first.summary == second.summary


@pytest.mark.slow
def test_a_second_run_takes_the_skewed_model_from_the_cache(run, monkeypatch):
    short = ["attack=skew", "attack.skew_steps=2", "recover.rounds=0"]
    first = run(*short, "cache=true")
    monkeypatch.delattr("fedmeta.attacks.searches.skew.learn_map")
    assert run(*short, "cache=true").summary == first.summary
    with pytest.raises(RunError, match="learn_map"):
        run(*short, "cache=true", "attack.skew=0.1")
