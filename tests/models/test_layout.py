"""Users' code gets channels-last only where it cannot notice."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from fedmeta.core.randomness import stream
from fedmeta.learning.building import network_of
from fedmeta.learning.choice import create_engine
from fedmeta.learning.losses import cross_entropy
from fedmeta.learning.optimizers import Adam
from fedmeta.learning.state import Learner
from fedmeta.models.conv4 import Conv4
from fedmeta.models.module import HandedModel


class Spy(nn.Module):
    """Notes the layout and the type of its convolution's output."""

    seen = []  # noqa: RUF012

    def __init__(self, channels, views):
        super().__init__()
        self.conv, self.views = nn.Conv2d(channels, 4, 3), views

    def forward(self, images):
        maps = self.conv(images)
        Spy.seen.append((maps.stride(1) == 1, maps.dtype))
        return maps.view(len(maps), -1) if self.views else maps.flatten(1)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("views", [False, True])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_users_model_gets_the_precision_and_any_layout_that_it_takes(channels, views, precision):
    model = HandedModel(2, 8, channels=channels, module=Spy(channels, views)).settled()
    engine = create_engine("reference", model, precision=precision)
    learner = Learner.starting_from(start := model.initialize(stream(0)))
    images = stream(1).random((4, *model.image_shape), np.float32)
    Spy.seen.clear()
    list(engine.fit(learner, [(images, np.arange(4) % 2)], cross_entropy, Adam(0.01)))
    assert engine.embed(learner.weights, images, 4).dtype == np.float32
    assert set(Spy.seen) == {(not views, getattr(torch, precision))}
    # Adam's first step moves each weight by the rate, so the fused one has met every gradient.
    assert np.median(np.abs(learner.weights - start)) == pytest.approx(0.01, rel=1e-3)


@pytest.fixture
def networks():
    model = Conv4(3, 12, channels=3)
    weights = model.initialize(stream(0))
    return network_of(model, weights), copy.deepcopy(create_engine("cpu", model).network(weights))


def test_an_adapters_gradients_keep_their_values_and_their_layout(networks):
    images, found = torch.rand(5, 3, 12, 12, generator=torch.Generator().manual_seed(0)), []
    for network in networks:
        wanted = [images.requires_grad_(), *network.parameters()]
        gradients = torch.autograd.grad(network(images).square().sum(), wanted)
        found.append(torch.cat([each.view(-1) for each in gradients]))
    assert (found[0] - found[1]).norm() < 1e-3 * found[0].norm()


def test_an_adapters_hook_sees_the_usual_layout(networks):
    seen, images = [], torch.zeros(2, 3, 12, 12)
    layer = networks[1].embedding[0].conv
    with layer.register_forward_hook(lambda *call: seen.append(call[2])):
        networks[1].embed(images)
    assert seen[-1].is_contiguous()
