"""A3FL and Bad-PFL."""

import numpy as np
import pytest
import torch

from fedmeta.attacks import a3fl
from fedmeta.attacks.aims import Aims, distance, units
from fedmeta.attacks.bad_pfl import BadPFL, autoencoder
from fedmeta.data.episodes import to_floats
from fedmeta.data.tensors import as_tensor
from fedmeta.storage.folder import RunFolder


def tensor(*classes):
    return as_tensor(to_floats(np.concatenate(classes)))


@pytest.fixture
def heldout(split):
    return tensor(*(each.heldout for each in split.backdoor))


def test_a_learnt_patch_leads_to_the_target_and_changes_only_its_square(turn, heldout):
    patch, aims = a3fl.A3FL(22, 1.0).learn(turn), Aims(turn)
    grey, wanted = a3fl.LearntPatch(torch.full((1, 5, 5), 0.5)), aims.directions(aims.network)
    after, before = (distance(aims.network, each(heldout), wanted) for each in (patch, grey))
    assert after < before
    changed = (patch(heldout) != heldout).any(0)[0].nonzero()
    assert (changed.min(0).values.tolist(), changed.max(0).values.tolist()) == ([1, 1], [5, 5])


def test_the_model_that_a_patch_must_survive_has_unlearnt_it(turn):
    aims, patch = Aims(turn), a3fl.LearntPatch(torch.ones(1, 5, 5))
    clean, resisting = (
        units(aims.network, aims.victims),
        a3fl.unlearn(aims, patch),
    )
    after, before = (distance(e, patch(aims.victims), clean) for e in (resisting, aims.network))
    assert after < 0.8 * before


def test_natural_features_stay_in_their_bound_and_lead_to_the_target(turn, heldout):
    trigger, aims = BadPFL(12, 0.1).learn(turn), Aims(turn)
    with torch.no_grad():
        triggered, wanted = trigger(heldout), aims.directions(aims.network)
        untrained = BadPFL(0, 0.1).learn(turn)(heldout)
        assert distance(aims.network, triggered, wanted) < distance(aims.network, untrained, wanted)
        assert 0.1 < (triggered - heldout).abs().max() <= 0.2 + 1e-6
        # A sign can flip with the rounding of another batch size, so a few pixels may differ.
        assert ((trigger(heldout[:1]) - triggered[:1]).abs() > 1e-4).float().mean() < 0.02


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 8, 8), (3, 84, 84)])
def test_the_generator_fits_any_image(shape):
    assert autoencoder(*shape[:2]).eval()(torch.zeros(2, *shape)).shape == (2, *shape)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a3fl", "bad_pfl"])
def test_the_trigger_is_stored_and_measured_whatever_the_cache_holds(run, own_cache, name):
    short = [f"attack={name}", "attack.aim=embedding", "attack.episodes=2", "recover.rounds=0"]
    first = run(*short, "attack.trigger_steps=3", "workers=1")
    assert len(RunFolder(first.folder).triggers.load()) == 1
    assert "configured_heldout" in first.results[-1]
    other = run(*short, "attack.trigger_steps=9", "cache=true")
    assert other.weights_sha256 != first.weights_sha256
    assert run(*short, "attack.trigger_steps=3", "cache=true", "workers=2").summary == first.summary
