import numpy as np
import pytest
import torch
from scipy.linalg import orthogonal_procrustes

from fedmeta.learning.similarity import peer_accuracy, procrustes


@pytest.mark.parametrize("width", [6, 90], ids=["narrow", "wider than the sample"])
def test_the_best_rotation_is_scipys(width):
    source, target = np.random.default_rng(0).normal(size=(2, 30, width))
    wanted = source @ orthogonal_procrustes(source, target)[0]
    rotate = procrustes(torch.tensor(source), torch.tensor(target))
    np.testing.assert_allclose(rotate(torch.tensor(source)), wanted, atol=1e-8)


def test_an_image_is_not_its_own_nearest_neighbour():
    features = torch.tensor([[1, 0], [1, 0.1], [0, 1], [1, 0.3]])
    assert peer_accuracy([features], [torch.tensor([0, 0, 1, 1])]) == 0.75
