import numpy as np
import pytest
import torch

from fedmeta.core.errors import FedmetaError
from fedmeta.core.plugins import Plugin, PluginConfig
from fedmeta.core.randomness import stream
from fedmeta.learning.choice import create_engine
from fedmeta.learning.losses import cross_entropy
from fedmeta.learning.optimizers import Adam
from fedmeta.learning.state import Learner
from fedmeta.models.base import create_model
from fedmeta.models.conv4 import Conv4

SOURCE = """
import torch
from collections import OrderedDict
from torch import nn

def conv4(channels):
    def block(inputs):
        conv = nn.Conv2d(inputs, 64, 3, 2, 1, bias=False)
        return nn.Sequential(OrderedDict(conv=conv, norm=nn.BatchNorm2d(64), relu=nn.ReLU()))
    return nn.Sequential(block(channels), block(64), block(64), block(64))

class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Conv2d(3, 4, 3).requires_grad_(False)
        self.rest = nn.Sequential(nn.Flatten(), nn.LazyLinear(8), nn.BatchNorm1d(8), nn.Dropout())
        self.unused = nn.Parameter(torch.ones(2))
        self.register_buffer("calls", torch.ones(()))

    def forward(self, images):
        self.calls += 1
        return self.rest(self.frozen(images)) * self.calls.item()

class Pair(nn.Linear):
    def __init__(self):
        super().__init__(10, 2)

    def forward(self, images):
        return images, images

def broken():
    return 1 / 0

def number():
    return 3
"""
IMAGES = np.random.default_rng(0).random((12, 10, 10, 3), np.float32)
LABELS, BATCHES = np.arange(12) % 3, np.arange(12).reshape(2, 6)


@pytest.fixture
def custom(tmp_path):
    (tmp_path / "models.py").write_text(SOURCE)

    def custom(target):
        plugin = Plugin.find("model", PluginConfig(target), tmp_path)
        return create_model("custom", 3, plugin, image_size=10, channels=3)

    return custom


def fitted(engine, weights):
    """From a moment of 0, Adam would magnify the rounding of the gradients that are near 0."""
    learner = Learner(weights.copy(), np.full_like(weights, 1e-3))
    batches = [(IMAGES[rows], LABELS[rows]) for rows in BATCHES]
    list(engine.fit(learner, batches, cross_entropy, Adam(0.01)))
    return learner.weights


def test_a_users_conv4_trains_and_embeds_as_ours(custom):
    theirs, ours = custom("models.py:conv4"), Conv4(3, 10, channels=3)
    assert theirs.shapes == ours.shapes  # so no running statistic is among them
    start, found = ours.initialize(stream(0)), []
    for model in (theirs, ours):
        engine = create_engine("reference", model)
        weights = fitted(engine, model.flatten(ours.tensors(start)))
        found.append((ours.flatten(model.tensors(weights)), engine.embed(weights, IMAGES, 6)))
    (weights, features), (our_weights, our_features) = found
    np.testing.assert_allclose(weights, our_weights, atol=1e-6)
    assert np.linalg.norm(features - our_features) < 1e-5 * np.linalg.norm(our_features)


def test_only_trainable_parameters_are_shared_and_the_rest_never_changes(custom):
    model = custom("models.py:Odd")
    names = {name.removeprefix("embedding.") for name in model.shapes if "head" not in name}
    assert names == {"unused", "rest.1.weight", "rest.1.bias", "rest.2.weight", "rest.2.bias"}
    engine, weights = create_engine("reference", model), model.initialize(stream(0))
    before = engine.embed(weights, IMAGES, 6)
    assert not np.array_equal(fitted(engine, weights), weights)
    assert np.array_equal(engine.embed(weights, IMAGES, 6), before)
    np.testing.assert_allclose(engine.embed(weights, IMAGES[:7], 6), before[:7], atol=1e-5)


def test_initial_weights_and_dropout_follow_the_seed_alone(custom, workers):
    model = custom("models.py:Odd")
    engine, state = create_engine("reference", model), torch.get_rng_state()
    results = list(workers.map(lambda n: fitted(engine, model.initialize(stream(n % 2))), range(8)))
    assert all(np.array_equal(each, results[n % 2]) for n, each in enumerate(results))
    assert not np.array_equal(*results[:2])
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("models.py:broken", r"models.py, line 32: ZeroDivisionError"),
        ("models.py:number", "gives a int, and must give a Module"),
        ("models.py:Pair", "must return one tensor"),
        ("models.py:Absent", "defines no Absent"),
        ("absent.py:Net", "cannot read .*absent.py"),
        ("models.py", "module.Name or FILE.py:Name"),
        ("torch.nn.Flatten", "0 trainable parameters"),
        ("nowhere.Net", "nowhere.Net"),
    ],
)
def test_a_mistake_in_a_model_is_named(custom, target, cause):
    with pytest.raises(FedmetaError, match=cause):
        assert custom(target).parameters
