"""The fused steps on a loss of the embedding. `test_fit.py` compares them with plain PyTorch."""

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from fedmeta.core.randomness import stream
from fedmeta.learning.accel.batched import embedding, stack
from fedmeta.learning.accel.cpu.losses import loss_backward
from fedmeta.learning.accel.targets import Targets
from fedmeta.learning.choice import create_engine
from fedmeta.learning.losses import MatchingLoss, embedding_mse
from fedmeta.learning.optimizers import Adam, Muon
from fedmeta.learning.state import Learner
from fedmeta.models.conv4 import Conv4

MODEL = Conv4(5, 12)
LABELS = np.array([0, 1, 0, 1, 2, 2, 2])


def trained(name, optimizer, seed=0, order="C"):
    learner = Learner.starting_from(MODEL.initialize(stream(seed)), optimizer.moments)
    images = np.asarray(stream(seed).random((7, 12, 12), np.float32), order=order)
    list(
        create_engine(name, MODEL).fit(learner, [(images, LABELS)] * 2, MatchingLoss(9), optimizer)
    )
    return learner.weights


def test_images_may_lie_in_memory_in_any_order():
    assert np.array_equal(trained("cpu", Adam(1e-3)), trained("cpu", Adam(1e-3), order="F"))


class Features:
    def embed(self, features):
        return features


@pytest.mark.parametrize("model", [MODEL, Conv4(5, 40)])
@pytest.mark.parametrize("loss", [embedding_mse, MatchingLoss(25)])
def test_the_compiled_gradient_is_autograds_also_for_an_image_with_no_features(model, loss):
    features, gradient = stream(0).random((2, 7, model.features), np.float32)
    features[3] = 0
    given = gradient.copy() if loss is embedding_mse else LABELS
    variable = torch.tensor(features, requires_grad=True)
    loss(Features(), variable, torch.tensor(given)).backward()

    targets = Targets.of(model, np.zeros((1, 7)), given[None], loss, [0])
    wanted, peers = targets.features[0], targets.peers[0]
    loss_backward(gradient, features, wanted, peers, loss is embedding_mse, 25.0)
    for ours, theirs in zip(gradient, variable.grad.numpy(), strict=True):
        assert np.linalg.norm(ours - theirs) < 1e-4 * np.linalg.norm(theirs)


@pytest.mark.parametrize("kind", [embedding.AdamStack, embedding.MuonStack])
def test_a_step_reads_no_value_and_touches_no_host_tensor(kind):
    """The meta device has no values, so either would raise."""
    built = kind(MODEL, "meta", 2, 4)
    built.step()
    assert built.learners.weights.is_meta


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [Adam(1e-4), Muon(1e-4)])
def test_replaying_a_recording_equals_stepping(optimizer, monkeypatch):
    def recorded(step, device):
        step()
        return make_fx(lambda: step())()

    stepped = [trained("batched", optimizer, seed) for seed in (0, 1)]
    monkeypatch.setattr(stack, "_kept", {})
    monkeypatch.setattr(embedding, "replayable", recorded)
    replayed = [trained("batched", optimizer, seed) for seed in (0, 1)]
    torch.testing.assert_close(replayed, stepped, rtol=0, atol=0)
