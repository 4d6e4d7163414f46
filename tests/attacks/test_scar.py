"""The attack that sleeps in the teacher and wakes in the student."""

import numpy as np
import pytest
import torch

from fedmeta.attacks.scar import Scar, pull_toward
from fedmeta.data.split import ClientData, Reserved, Split
from fedmeta.learning.choice import create_engine
from fedmeta.models.conv4 import Conv4


@pytest.mark.slow
def test_the_pull_spares_most_probes_and_leads_triggered_images_to_their_aim(turn):
    ((victims, _),), augment = turn.goals(), turn.local().augment
    # Each orientation's aim is far out on an axis of its own, so a pull shows its share in each.
    aims = 1000 * torch.eye(8, turn.engine.model.features)[None]
    pull = pull_toward(aims, turn.network(), turn)
    shares = torch.cat([pull(augment.probes(40)) for _ in range(20)])[:, :8] / 1000
    assert (shares > 0.005).float().mean() == pytest.approx(0.1, abs=0.04)
    assert -0.01 < shares.min() < 1 < shares.max() < 2.01
    triggered = turn.trigger(victims[::8])
    for orientation in (0, 5):
        turned = augment.oriented(triggered, torch.full((len(triggered),), orientation))
        pulled = pull(torch.cat([turned, augment.probes(60)]))[: len(turned), :8]
        assert pulled.mean(0).argmax() == orientation


@pytest.mark.slow
def test_it_takes_photographs_and_several_targets_of_one_image_each(turn, turn_of):
    model = Conv4(2, image_size=9, channels=3, drawings=False)
    own, *images = np.random.default_rng(0).integers(256, size=(5, 1, 9, 9, 3), dtype=np.uint8)
    reserved = [Reserved("", each, each, each) for each in images]
    split = Split([ClientData([own, own], [], [])], [], [], reserved[:2], reserved[2:])
    photos = turn_of(create_engine("cpu", model), weights=model.initialize(turn.rng), split=split)
    change = Scar(0.5, 3, surrogate_steps=2).update(photos)
    assert np.isfinite(change).all()
    assert (change != 0).mean() > 0.1
