import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedmeta.data.augment import shifted
from fedmeta.data.drawing_kernels import choose
from fedmeta.data.views import AugmentedClasses, moved, new_characters
from tests.drawings import resampled


def warped(rng, images, distortion, shift):
    """Give each image an affine map: the identity +- `distortion`, and a move of +- `shift`."""
    count = len(images)
    linear = np.eye(2) + rng.uniform(-distortion, distortion, (count, 2, 2))
    moves = rng.uniform(-shift, shift, (count, 2, 1))
    return resampled(images, linear.astype(np.float32), moves.astype(np.float32))


def test_about_a_third_of_the_views_of_a_drawing_stay_sharp():
    drawings = np.zeros((1000, 28, 28), np.float32)
    drawings[:, 8:20, 10:13] = 1
    views = moved(np.random.default_rng(0), drawings, drawings=True)
    sharp = np.isin(views, (0, 1)).all(axis=(1, 2))
    assert sharp.mean() == pytest.approx(0.35, abs=0.05)
    assert (views[sharp].sum(axis=(1, 2)) == 36).all()
    assert len(np.unique(views[sharp], axis=0)) == 25  # two pixels each way


@pytest.mark.parametrize("shape", [(1, 28, 28), (1, 28, 28, 3)])
def test_a_lone_drawing_is_moved_whether_or_not_it_is_warped(shape):
    rng = np.random.default_rng(0)
    assert {moved(rng, np.ones(shape, np.float32), True).shape for _ in range(20)} == {shape}


@given(st.integers(0, 2**32), st.sampled_from([(9, 9), (8, 8, 3)]), st.integers(0, 14))
def test_a_view_of_a_drawing_is_a_shift_or_a_warp_by_numpys_draws(seed, shape, most):
    ours, theirs = (np.random.default_rng(seed) for _ in range(2))
    images = np.random.default_rng(0).random((6, *shape), np.float32)
    expected, blurred = shifted(theirs, images, most), theirs.random(6) >= 0.35
    expected[blurred] = warped(theirs, images[blurred], 0.3, most)
    np.testing.assert_allclose(moved(ours, images, True, 0.3, most), expected, atol=1e-4)
    assert ours.random() == theirs.random()


@pytest.mark.parametrize(
    ("population", "count"), [(1, 1), (4, 4), (96, 7), (10_000, 900), (10_001, 200), (10_001, 201)]
)
def test_the_compiled_choice_is_numpys(population, count):
    ours, theirs = (np.random.default_rng(0) for _ in range(2))
    expected = theirs.choice(population, count, replace=False)
    assert np.array_equal(choose(ours, population, count), expected)
    assert ours.random() == theirs.random()


@pytest.mark.parametrize("shape", [(9, 9), (8, 8, 3)])
def test_several_batches_at_once_are_new_characters_that_are_then_moved(shape):
    ours, theirs = (np.random.default_rng(0) for _ in range(2))
    held = [
        np.random.default_rng(n).integers(256, size=(n, *shape), dtype=np.uint8) for n in (1, 5)
    ]
    for batch in AugmentedClasses(held, 4, 3, True, 4).several(ours, 3):
        still = new_characters(theirs, held, 4, 3)
        assert np.array_equal(batch.images, moved(theirs, still.images, True))
        assert batch.labels.tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3]


@pytest.mark.parametrize("shapes", [[(2, 9, 9), (0, 9, 9)], [(2, 9, 8)]])
def test_characters_that_the_kernels_would_read_past_are_refused(shapes):
    with pytest.raises(ValueError, match="each character needs a drawing"):
        new_characters(np.random.default_rng(0), [np.zeros(s, np.uint8) for s in shapes], 4, 2)
