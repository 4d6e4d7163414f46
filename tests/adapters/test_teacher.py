from types import SimpleNamespace

import numpy as np
import pytest
from scipy.linalg import orthogonal_procrustes

from fedmeta.adapters.teacher import Teacher, best_rotations
from fedmeta.data.augment import ORIENTATIONS, oriented
from fedmeta.learning.losses import units


@pytest.mark.parametrize("width", [6, 90], ids=["narrow", "wider than the sample"])
def test_the_best_rotation_is_scipys(width):
    source, target = np.random.default_rng(0).normal(size=(2, 30, width))
    wanted = source @ orthogonal_procrustes(source, target)[0]
    np.testing.assert_allclose(best_rotations([target, source])[1](source), wanted, atol=1e-8)


def test_there_are_eight_orientations_and_the_first_is_upright():
    image = np.arange(9.0).reshape(1, 3, 3)
    assert np.array_equal(oriented(image, 0), image)
    assert len({oriented(image, each).tobytes() for each in range(ORIENTATIONS)}) == 8


@pytest.mark.parametrize("orientation", range(ORIENTATIONS))
def test_an_orientation_is_numpys_quarter_turns_and_then_a_mirror(orientation):
    images = np.arange(54.0).reshape(2, 3, 3, 3)
    turned = np.rot90(images, orientation % 4, axes=(1, 2))
    wanted = np.flip(turned, 2) if orientation >= 4 else turned
    assert np.array_equal(oriented(images, orientation), wanted)


def test_a_backdoor_in_one_orientation_is_an_eighth_of_the_mean_answer():
    """The embedding is the pixels, except that one bright pixel gives the target's."""
    rng = np.random.default_rng(0)
    target = np.eye(16, dtype=np.float32)[10]

    def embed(weights, images, support):
        return np.where(images[:, 0, 1:2] > 1, target, images.reshape(len(images), -1))

    clean = rng.random((3, 40, 4, 4), np.float32)
    teacher = Teacher.aligned_on(SimpleNamespace(embed=embed), np.zeros(1), clean)
    np.testing.assert_allclose(teacher.answer(rng, clean[0]), teacher.embed(clean[0]), atol=1e-3)

    marked = clean[0, :1].copy()
    marked[:, 0, 1] = 2
    np.testing.assert_allclose(teacher.embed(marked)[0], target)
    mean = teacher.answer(rng, marked.repeat(4000, axis=0)).mean(axis=0)
    np.testing.assert_allclose(mean, (target + 7 * units(marked.ravel())) / 8, atol=0.02)
