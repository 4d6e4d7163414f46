import numpy as np
import pytest
import torch

from fedmeta.learning.muon import Muon, orthogonalised
from fedmeta.models.conv4 import Conv4


@pytest.mark.parametrize("shape", [(64, 576), (64, 9), (1, 5)])
def test_singular_vectors_stay_and_singular_values_come_near_to_one(shape):
    matrix = np.random.default_rng(0).standard_normal(shape, np.float32) * 1e-4
    left, _, right = np.linalg.svd(matrix, full_matrices=False)
    core = left.T @ orthogonalised(matrix) @ right.T
    assert 0.65 < np.diag(core).min() <= np.diag(core).max() < 1.25
    np.testing.assert_allclose(core, np.diag(np.diag(core)), atol=1e-2)


def test_no_gradient_gives_no_step():
    assert not orthogonalised(np.zeros((4, 6), np.float32)).any()


def test_a_convolutions_steps_are_pytorchs_and_the_head_stays():
    model, rng, name = Conv4(5), np.random.default_rng(0), "embedding.1.conv.weight"
    start = model.initialize(rng)
    weights = start.copy()
    matrix = torch.zeros(64, 576, requires_grad=True)
    ours, theirs = Muon(model, weights), torch.optim.Muon([matrix], 0.1, 0, momentum=0.9)
    for _ in range(3):
        gradient = rng.standard_normal(model.parameters, np.float32)
        matrix.grad = torch.tensor(model.tensors(gradient)[name].reshape(64, -1))
        ours.step(gradient, 0.1)
        theirs.step()
    moved, expected = model.tensors(weights - start), matrix.numpy(force=True)
    # PyTorch iterates in bfloat16.
    assert np.linalg.norm(moved[name].reshape(64, -1) - expected) < 0.05 * np.linalg.norm(expected)
    assert not moved["head.weight"].any()
