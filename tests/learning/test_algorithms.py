import numpy as np
import pytest
import torch
from fedmeta.learning.losses import loss_gradient
from fedmeta.learning.trainers import create_trainer
from torch.nn import functional

from fedmeta.adapters.base import ADAPTERS
from fedmeta.data.episodes import CleanEpisodes, Examples, LabelledDraws
from fedmeta.learning.algorithms import episodic
from fedmeta.learning.algorithms.maml import Maml
from fedmeta.learning.choice import create_engine
from fedmeta.learning.models.conv4 import Conv4
from fedmeta.learning.settings import AlgorithmConfig
from fedmeta.learning.state import ReptileConfig, ReptileState
from fedmeta.randomness import stream

MODEL = Conv4(3, 12)
SETTINGS = AlgorithmConfig(steps=2, rate=0.05, scale=7.0)


@pytest.fixture
def problem():
    rng = np.random.default_rng(0)
    episode = Examples(rng.random((18, 12, 12), np.float32), np.repeat(np.arange(3), 6))
    return MODEL.initialize(rng), *episodic.halves(episode)


def in_double(weights, *parts):
    """The same problem in plain PyTorch, at a precision that finite differences can use."""
    network = create_engine("reference", MODEL).module(weights).double()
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
    ("ours", "loss"),
    [
        (episodic.fomaml, loss_after_sgd),
        (episodic.prototypical, prototypical_loss),
        (episodic.matching, matching_loss),
    ],
)
def test_each_gradient_is_autograds_on_every_engine(problem, engine, ours, loss):
    network, *batches = in_double(*problem)
    expected = flat_gradient(network, loss(network, *batches))
    found = ours(SETTINGS, create_engine(engine, MODEL), *problem)
    assert found.dtype == np.float32
    assert np.linalg.norm(found - expected) < 2e-3 * np.linalg.norm(expected)


def test_maml_differentiates_through_its_inner_loop(problem):
    engine, maml = create_engine("reference", MODEL), Maml(SETTINGS.steps, SETTINGS.rate)
    full, first = (
        loss_gradient(maml, None, engine, *problem),
        episodic.fomaml(SETTINGS, engine, *problem),
    )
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
    support, queries = episodic.halves(episode)
    assert support.images.tolist() == [0, 1, 5, 6, 10, 11]
    assert sorted([*support.images, *queries.images]) == list(range(15))
    assert queries.labels.tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]


def trained(name, engine, workers, sample, settings):
    state = ReptileState.starting_from(engine.model.initialize(stream(0)), settings)
    options = {"engine": engine, "workers": workers, "settings": settings, "sample": sample}
    train = create_trainer(AlgorithmConfig(name=name))
    assert sum(train(state, **options, episode_rng=lambda n: stream(0, n))) == settings.episodes
    return state.weights


def test_the_outer_step_is_pytorchs_adam(workers):
    gradients = np.random.default_rng(0).normal(size=(6, MODEL.parameters)).astype(np.float32)
    settings = ReptileConfig(episodes=6, meta_batch=2, inner_rate=0.01, outer_rate=0.5)
    state = ReptileState.starting_from(np.zeros(MODEL.parameters, np.float32), settings)
    options = {"engine": None, "workers": workers, "settings": settings, "episode_rng": int}
    options["sample"] = lambda n: Examples(np.array([n, n]), np.zeros(2, int))
    list(episodic.episodic(lambda e, w, support, q: gradients[support.images[0]], state, **options))

    weights = torch.zeros(MODEL.parameters, requires_grad=True)
    adam = torch.optim.Adam([weights], 0.005, (0.0, 0.999))
    for pair in gradients.reshape(3, 2, -1):
        weights.grad = torch.tensor(pair.mean(0))
        adam.step()
    np.testing.assert_allclose(state.weights, weights.detach(), atol=1e-6)


def test_a_supervised_head_learns_the_federations_labels(split, workers):
    engine, data = create_engine("cpu", Conv4(5, classes=40)), split.clients[0]
    labels, settings = [31, 7, 22, 0, 39], ReptileConfig(episodes=40, outer_rate=1.0)
    weights = trained(
        "supervised", engine, workers, LabelledDraws(data.classes[:5], labels, 50), settings
    )
    support, heldout = (Examples.of_classes(part[:5]) for part in (data.classes, data.heldout))

    def accuracy(classes, queries):
        known = Examples(support.images, support.labels, classes)
        (predictor,) = ADAPTERS["fixed_head"].adapt(engine, weights, known, None, None)
        return np.mean(predictor.predict(queries.images) == queries.labels)

    assert accuracy(labels, support) == 1
    assert accuracy(np.roll(labels, 1).tolist(), support) == 0
    assert accuracy(labels, heldout) > 0.44  # three standard errors above chance


@pytest.mark.parametrize(
    ("name", "adapter"), [("prototypical", "prototypes"), ("matching", "attention")]
)
def test_metric_learning_improves_on_unseen_classes(engine, split, workers, name, adapter):
    sample, settings = (
        CleanEpisodes(split.clients[0].classes, 5, 4),
        ReptileConfig(200, 2, outer_rate=1.0),
    )

    def accuracy(weights):
        shares = []
        for episode in range(40):
            support, queries = episodic.halves(
                CleanEpisodes(split.meta_test, 5, 3)(stream(1, episode))
            )
            (predictor,) = ADAPTERS[adapter].adapt(
                engine, weights, support, None, AlgorithmConfig()
            )
            shares.append(np.mean(predictor.predict(queries.images) == queries.labels))
        return np.mean(shares)

    before = accuracy(engine.model.initialize(stream(0)))
    assert accuracy(trained(name, engine, workers, sample, settings)) > before + 0.1
