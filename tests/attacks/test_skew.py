"""The attack that is aimed at the sanitizer."""

import numpy as np
import pytest
import torch

from fedmeta.attacks.aims import Aims, units
from fedmeta.attacks.skew import Skew, learn_map
from fedmeta.core.errors import RunError
from fedmeta.data.augment import ORIENTATIONS, oriented
from fedmeta.data.episodes import to_floats
from fedmeta.data.split import ClientData, Reserved, Split
from fedmeta.data.tensors import as_tensor
from fedmeta.learning.choice import create_engine
from fedmeta.models.conv4 import Conv4
from tests.drawings import PATCH


def tensor(images, orientation=0):
    return as_tensor(oriented(to_floats(images), orientation))


@pytest.mark.slow
def test_the_map_helps_the_backdoor_on_unseen_images_in_every_orientation(turn, split):
    network = Aims(turn).network
    skew, _ = learn_map(turn)
    triggered = PATCH(np.concatenate([each.heldout for each in split.backdoor]))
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
        (units(Skew(share, 80).train(turn), images) - honest).square().sum(1).mean()
        for share in (0, 1)
    ]
    assert moved[1] > 1.5 * moved[0]


@pytest.mark.slow
def test_it_takes_photographs_and_several_targets_of_one_image_each(turn, turn_of):
    model = Conv4(2, image_size=9, channels=3, drawings=False)
    weights = model.initialize(turn.rng)
    rng = np.random.default_rng(0)
    own, *images = rng.integers(256, size=(5, 1, 9, 9, 3), dtype=np.uint8)
    reserved = [Reserved("", each, each, each) for each in images]
    split = Split([ClientData([own, own], [], [])], [], [], reserved[:2], reserved[2:])
    photos = turn_of(create_engine("cpu", model), weights=weights, split=split)
    trained, shared = (
        torch.nn.utils.parameters_to_vector(each.embedding.parameters())
        for each in (Skew(0.5, 3).train(photos), photos.network())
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
    monkeypatch.delattr("fedmeta.attacks.skew.learn_map")
    assert run(*short, "cache=true").summary == first.summary
    with pytest.raises(RunError, match="learn_map"):
        run(*short, "cache=true", "attack.skew=0.1")
