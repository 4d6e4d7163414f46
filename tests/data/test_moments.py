import numpy as np
import pytest
from scipy import ndimage

from fedmeta.data import moments
from fedmeta.data.comparison_views import MOST_VIEWS, comparison_views, tensor_views
from fedmeta.data.tensors import as_array, as_tensor


def standardised(drawings):
    return as_array(moments.standardised(as_tensor(drawings)))


def box(top, left, height, width, side=28):
    drawing = np.zeros((side, side), np.float32)
    drawing[top : top + height, left : left + width] = 1
    return drawing


def spreads(drawing):
    places = np.indices(drawing.shape).reshape(2, -1)
    return np.sqrt(np.diag(np.cov(places, aweights=drawing.ravel(), ddof=0)))


@pytest.mark.parametrize("square", [(0, 0, 9, 9), (15, 3, 12, 12), (1, 2, 25, 25)])
def test_a_square_gets_one_place_and_size(square):
    (result,) = standardised(box(*square)[None])
    assert ndimage.center_of_mass(result) == pytest.approx((13.5, 13.5), abs=0.05)
    assert spreads(result) == pytest.approx([0.185 * 28] * 2, abs=0.3)


def test_a_narrow_drawing_is_widened_half_of_the_way():
    tall, wide = spreads(standardised(box(2, 3, 24, 6)[None])[0])
    assert tall / wide == pytest.approx(np.sqrt(24 / 6), rel=0.05)


def test_blank_paper_stays_a_dot_stays_small_and_dirt_moves_nothing():
    square = box(2, 2, 10, 10)
    drawings = np.stack([0 * square, box(3, 3, 1, 1), square, np.maximum(square, 0.2)])
    blank, dot, clean, dirty = standardised(drawings)
    assert not blank.any()
    assert not standardised(drawings[:1]).any()
    assert dot.sum() == pytest.approx(2.5**2, rel=0.1)
    assert np.array_equal(dirty > 0.9, clean > 0.9)


def test_far_specks_neither_move_nor_shrink_a_drawing():
    clean = box(9, 8, 10, 8)
    speckled = clean.copy()
    speckled[1:4:2, 1:6:2] = speckled[24::2, 22::2] = 1
    np.testing.assert_allclose(*standardised(np.stack([clean, speckled])), atol=0.05)


def test_colour_moves_as_grey_does():
    grey = box(1, 9, 8, 14)[None]
    colour = standardised(np.stack([grey] * 3, axis=3))
    assert colour.dtype == np.float32
    assert np.allclose(colour[..., 1], standardised(grey), atol=1e-5)


@pytest.mark.parametrize("shape", [(3, 9, 9), (3, 9, 9, 3)])
def test_an_exported_models_views_are_those_of_evaluation(shape):
    images, drawings = np.random.default_rng(0).random(shape, np.float32), len(shape) == 3
    np.testing.assert_array_equal(
        [as_array(each) for each in tensor_views(as_tensor(images), drawings)],
        comparison_views(images, drawings, MOST_VIEWS),
    )
