from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

from fedmeta.data.episodes import Examples, halves
from fedmeta.learning.algorithms.base import ALGORITHMS, Algorithm, LocalTraining
from fedmeta.learning.building import network_of
from fedmeta.learning.choice import create_engine
from fedmeta.learning.settings import AlgorithmConfig
from fedmeta.learning.state import ReptileConfig, ReptileState
from fedmeta.models.conv4 import Conv4

MODEL = Conv4(3, 12)
SETTINGS = AlgorithmConfig(steps=2, rate=0.05, scale=7.0)


@pytest.fixture
def problem():
    rng = np.random.default_rng(0)
    episode = Examples(rng.random((18, 12, 12), np.float32), np.repeat(np.arange(3), 6))
    return MODEL.initialize(rng), *halves(episode)


def gradient(name, engine, problem):
    local = LocalTraining(create_engine(engine, MODEL), None, ReptileConfig(), None, None)
    return ALGORITHMS.build(replace(SETTINGS, name=name)).episode_gradient(local, *problem)


def in_double(weights, *parts):
    """The same problem in plain PyTorch, at a precision that finite differences can use."""
    network = network_of(MODEL, weights).double()
    return network, *((torch.tensor(p.images).double(), torch.tensor(p.labels)) for p in parts)


def flat_gradient(network, loss):
    network.zero_grad()
    loss.backward()
    tensors = {
        name: (torch.zeros_like(each) if each.grad is None else each.grad).float().numpy()
        for name, each in network.named_parameters()
    }
    return MODEL.flatten(tensors)


def loss_after_sgd(network, support, queries):
    sgd = torch.optim.SGD(network.parameters(), SETTINGS.rate)
    for _ in range(SETTINGS.steps):
        sgd.zero_grad()
        functional.cross_entropy(network(support[0]), support[1]).backward()
        sgd.step()
    return functional.cross_entropy(network(queries[0]), queries[1])


def prototypical_loss(network, support, queries):
    known, asked = network.embed(torch.cat([support[0], queries[0]])).split(9)
    prototypes = known.view(3, 3, -1).mean(1)
    return functional.cross_entropy(-(torch.cdist(asked, prototypes) ** 2), queries[1])


def matching_loss(network, support, queries):
    units = functional.normalize(network.embed(torch.cat([support[0], queries[0]])))
    attention = (SETTINGS.scale * units[9:] @ units[:9].T).softmax(1)
    return functional.nll_loss(attention.view(9, 3, 3).sum(2).log(), queries[1])


@pytest.mark.parametrize("engine", ["cpu", "reference", "batched"])
@pytest.mark.parametrize(
    ("name", "loss"),
    [
        ("fomaml", loss_after_sgd),
        ("prototypical", prototypical_loss),
        ("matching", matching_loss),
    ],
)
def test_each_gradient_is_autograds_on_every_engine(problem, engine, name, loss):
    network, *batches = in_double(*problem)
    expected = flat_gradient(network, loss(network, *batches))
    found = gradient(name, engine, problem)
    assert found.dtype == np.float32
    assert np.linalg.norm(found - expected) < 2e-3 * np.linalg.norm(expected)


def test_maml_differentiates_through_its_inner_loop(problem):
    full, first = (gradient(name, "reference", problem) for name in ("maml", "fomaml"))
    direction, step = (full - first) / np.linalg.norm(full - first), 1e-8

    def moved(distance):
        network, *batches = in_double(*problem)
        for name, each in network.named_parameters():
            each.data += distance * torch.tensor(MODEL.tensors(direction)[name].copy()).double()
        return loss_after_sgd(network, *batches).item()

    slope = (moved(step) - moved(-step)) / (2 * step)
    assert full @ direction == pytest.approx(slope, rel=0.01)
    assert first @ direction != pytest.approx(slope, rel=0.2)


def test_support_and_queries_share_no_example():
    episode = Examples(np.arange(15, dtype=np.float32), np.repeat(np.arange(3), 5))
    support, queries = halves(episode)
    assert support.images.tolist() == [0, 1, 5, 6, 10, 11]
    assert sorted([*support.images, *queries.images]) == list(range(15))
    assert queries.labels.tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]


def test_the_outer_step_is_pytorchs_adam(workers):
    gradients = np.random.default_rng(0).normal(size=(6, MODEL.parameters)).astype(np.float32)
    settings = ReptileConfig(episodes=6, meta_batch=2, inner_rate=0.01, outer_rate=0.5)
    state = ReptileState.starting_from(np.zeros(MODEL.parameters, np.float32), settings)
    options = {"workers": workers, "settings": settings, "episode_rng": int}
    options["engine"] = create_engine("cpu", MODEL)
    options["sample"] = lambda n: Examples(np.array([n, -1]), np.zeros(2, int))

    class Given(Algorithm):
        def episode_gradient(self, local, weights, support, queries):
            return gradients[support.images[0]]

    list(Given().train_round(state, LocalTraining(**options)))

    weights = torch.zeros(MODEL.parameters, requires_grad=True)
    adam = torch.optim.Adam([weights], 0.005, (0.0, 0.999))
    for pair in gradients.reshape(3, 2, -1):
        weights.grad = torch.tensor(pair.mean(0))
        adam.step()
    np.testing.assert_allclose(state.weights, weights.detach(), atol=1e-6)
