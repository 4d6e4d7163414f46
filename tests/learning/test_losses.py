"""Each hand-written gradient against autograd on the loss as its paper writes it."""

import numpy as np
import pytest
import torch
from torch.nn.functional import cosine_similarity, cross_entropy

from fedmeta.adapters.noisy import GatedAttention
from fedmeta.learning.losses import (
    copy_loss_gradient,
    peer_attention,
    peer_loss_gradient,
    prototype_loss_gradient,
    same_class,
)

LABELS = np.array([0, 2, 1, 0, 2, 0, 3, 1])  # unequal classes, one of them a single image
BATCH = np.array([6, 0, 3, 3, 7])


@pytest.fixture
def features():
    return np.random.default_rng(0).random((len(LABELS), 12), np.float32)


def variable(array):
    return torch.tensor(array, dtype=torch.float64, requires_grad=True)


def test_the_prototype_loss(features):
    x = variable(features)
    prototypes = torch.stack([x[label == LABELS].mean(dim=0) for label in range(4)])
    cross_entropy(-(torch.cdist(x[BATCH], prototypes) ** 2), torch.tensor(LABELS[BATCH])).backward()
    np.testing.assert_allclose(prototype_loss_gradient(features, LABELS, BATCH), x.grad, atol=1e-6)


def test_the_copying_loss(features):
    x, wanted = variable(features), torch.nn.functional.normalize(variable(features[::-1].copy()))
    (torch.nn.functional.normalize(x) - wanted).square().sum(dim=1).mean().backward()
    ours = copy_loss_gradient(features, wanted.numpy(force=True))
    np.testing.assert_allclose(ours, x.grad, atol=1e-6)


def test_the_loss_on_attention_among_peers(features):
    wanted = 0.5 * same_class(np.arange(8) // 2) + 0.5 * peer_attention(features[::-1], 25)
    np.testing.assert_allclose(wanted.sum(axis=1), 1, atol=1e-6)
    x = variable(features)
    others = ~torch.eye(8, dtype=bool)
    logits = 25 * cosine_similarity(x[:, None], x, dim=2)
    cross_entropy(logits[others].view(8, 7), torch.tensor(wanted)[others].view(8, 7)).backward()
    np.testing.assert_allclose(peer_loss_gradient(features, wanted, 25), x.grad, atol=1e-5)


def gated_logits(queries, support, gates, scales):
    return scales[LABELS] * cosine_similarity(gates[LABELS] * queries[:, None], support, dim=2)


def gated_loss(x, gates, scales):
    itself = torch.tensor((BATCH[:, None] == np.arange(8)) & (LABELS != 3))
    attention = gated_logits(x[BATCH], x, gates, scales).masked_fill(itself, -torch.inf).softmax(1)
    return -(attention * torch.tensor(LABELS[BATCH, None] == LABELS)).sum(dim=1).log().mean()


def test_gated_attention_and_its_gradients(features):
    head, rng = GatedAttention(LABELS, 12, scale=10), np.random.default_rng(1)
    head.gates[:], head.scales[:] = rng.random((4, 12)), rng.uniform(1, 10, 4)
    x, gates, scales = variables = [variable(a) for a in (features, head.gates, head.scales)]

    attention = gated_logits(x[:3] + 1, x, gates, scales).softmax(1).detach().numpy()
    expected = np.transpose([attention[:, label == LABELS].sum(axis=1) for label in range(4)])
    np.testing.assert_allclose(head.probabilities(features[:3] + 1, features), expected, atol=1e-6)

    gated_loss(x, gates, scales).backward()
    for ours, exact in zip(head.gradients(features, BATCH), variables, strict=True):
        np.testing.assert_allclose(ours, exact.grad, atol=1e-6)


def test_gates_follow_adam_and_stay_between_0_and_1(features):
    head = GatedAttention(LABELS, 12, scale=10)
    gates, scales = variable(head.gates), variable(head.scales)
    adam = torch.optim.Adam([gates, scales], 0.2, (0.0, 0.999))
    for _ in range(8):
        head.learn(features, BATCH, 0.2)
        adam.zero_grad()
        gated_loss(variable(features), gates, scales).backward()
        adam.step()
        gates.data.clamp_(0, 1)
    assert (head.gates.min(), head.gates.max()) == (0, 1)
    np.testing.assert_allclose(head.gates, gates.detach(), atol=2e-3)
    np.testing.assert_allclose(head.scales, scales.detach(), atol=2e-3)
