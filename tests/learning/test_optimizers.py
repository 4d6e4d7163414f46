import numpy as np
import pytest
import torch

from fedmeta.learning import optimizers
from fedmeta.learning.accel.cpu.muon import make_workspace, muon_step
from fedmeta.learning.optimizers import Muon, Slot, orthogonalised
from fedmeta.models.conv4 import Conv4


@pytest.mark.parametrize("has_bfloat16", [False, True])
@pytest.mark.parametrize("shape", [(64, 576), (64, 9), (1, 5), (300, 128)])
def test_singular_vectors_stay_and_singular_values_come_near_to_one(
    shape, has_bfloat16, monkeypatch
):
    monkeypatch.setattr(optimizers, "_multiplies_bfloat16", lambda _: has_bfloat16)
    matrix = np.random.default_rng(0).standard_normal(shape, np.float32) * 1e-4
    left, _, right = np.linalg.svd(matrix, full_matrices=False)
    core = left.T @ orthogonalised(torch.tensor(matrix)).float().numpy() @ right.T
    assert 0.65 < np.diag(core).min() <= np.diag(core).max() < 1.25
    np.testing.assert_allclose(core, np.diag(np.diag(core)), atol=1e-2)


def test_no_gradient_gives_no_step():
    assert not orthogonalised(torch.zeros(4, 6)).any()


def test_a_convolutions_steps_are_those_of_pytorchs_muon():
    filters, velocity, squares = torch.zeros(3, 64, 64, 3, 3)
    matrix = torch.zeros(64, 576, requires_grad=True)
    theirs = torch.optim.Muon([matrix], 0.1, 0, momentum=0.9)
    for count in (1, 2, 3):
        matrix.grad = torch.randn(64, 576, generator=torch.Generator().manual_seed(count))
        Muon(0.1).step(
            [Slot(filters, matrix.grad.view_as(filters), [velocity, squares])], count, 0.1
        )
        theirs.step()
    # PyTorch iterates in bfloat16.
    assert (filters.flatten(1) - matrix).norm() < 0.05 * matrix.norm()


@pytest.mark.parametrize("decay", [1, 0.9, 0.5, 0], ids="singular values in a ratio of {}".format)
@pytest.mark.parametrize("size", [0, 1e-9, 1e4])
def test_muon_in_float32_is_the_float64_one_however_lopsided_the_gradient(decay, size):
    model, rng = Conv4(5, channels=3), np.random.default_rng(0)
    compiled, gradient = np.zeros((2, model.parameters), np.float32)
    for tensor in model.tensors(gradient).values():
        noise = rng.standard_normal((len(tensor), tensor.size // len(tensor)))
        left, values, right = np.linalg.svd(noise, full_matrices=False)
        tensor[...] = (size * left * decay ** np.arange(len(values)) @ right).reshape(tensor.shape)

    def stepped(name, dtype):
        slope = torch.tensor(model.contiguous(gradient)[name], dtype=dtype)
        weight, *moments = torch.zeros(3, *slope.shape, dtype=dtype)
        Muon(0.1).step([Slot(weight, slope, moments)], 1, 0.1)
        return weight.numpy()

    moments, offsets = np.zeros(2 * model.parameters, np.float32), np.array(model.offsets)
    muon_step(compiled, moments, gradient.copy(), offsets, make_workspace(), 1, 0.1)
    for name in model.embedding_shapes:
        exact = stepped(name, torch.float64)
        for found in (model.tensors(compiled)[name], stepped(name, torch.float32)):
            assert np.linalg.norm(found - exact) <= 0.01 * np.linalg.norm(exact)
