import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from fedmeta.data import augment
from fedmeta.data.augment import (
    each_oriented,
    erased,
    mirrored_at_random,
    oriented,
    random_lines,
    shifted,
    speckled,
    spliced,
    tinted,
    turned_at_random,
)
from fedmeta.data.episodes import take, to_floats
from fedmeta.data.views import new_characters
from tests.drawings import resampled

seeds = st.integers(0, 2**32)


def rng(seed=5):
    return np.random.default_rng(seed)


def test_shifts_reach_two_pixels_each_way():
    images = np.zeros((500, 28, 28), np.float32)
    images[:, 10, 15] = 1
    places = {(row, column) for _, row, column in np.argwhere(shifted(rng(), images, 2))}
    assert places == {(row, column) for row in range(8, 13) for column in range(13, 18)}


@given(seeds, st.sampled_from([0, 2, 14]))
def test_a_warp_is_scipys(seed, reach):
    random, centre = rng(seed), np.full(2, 13.5)
    images = random.random((3, 28, 28), np.float32)
    linear = np.float32(np.eye(2) + random.uniform(-0.5, 0.5, (3, 2, 2)))
    moves = np.float32(random.uniform(-reach, reach, (3, 2, 1)))
    expected = [
        ndimage.affine_transform(x, a, centre - a @ centre + b[:, 0], order=1, mode="grid-constant")
        for x, a, b in zip(images, linear, moves, strict=True)
    ]
    np.testing.assert_allclose(resampled(images, linear, moves), expected, atol=1e-4)


@given(seeds)
def test_a_splice_is_about_half_of_each_and_the_same_for_a_pair(seed):
    joined = spliced(
        np.ones((2, 28, 28)), np.zeros((2, 28, 28)), random_lines(rng(seed), 1).repeat(2, 0)
    )
    assert np.array_equal(*joined)
    assert 0.39 < joined.mean() < 0.61


@pytest.mark.parametrize(
    "change",
    [
        lambda images: shifted(rng(1), images, 2),
        lambda images: resampled(images, *(rng(1).random((4, 2, n), np.float32) for n in (2, 1))),
        lambda images: spliced(images, 1 - images, random_lines(rng(1), 4)),
    ],
)
def test_each_channel_is_changed_as_a_grey_image_is(change):
    images = rng(0).random((4, 19, 19, 3), np.float32)
    expected = np.stack([change(images[..., channel]) for channel in range(3)], axis=3)
    assert np.array_equal(change(images), expected)


def test_a_large_batch_is_warped_as_its_images_are_one_by_one():
    images = rng().random((25, 28, 28), np.float32)
    linear, moves = rng(1).random((25, 2, 2), np.float32), rng(2).random((25, 2, 1), np.float32)
    singly = [resampled(images[[n]], linear[[n]], moves[[n]])[0] for n in range(25)]
    np.testing.assert_allclose(resampled(images, linear, moves), singly, atol=1e-5)


@pytest.mark.parametrize("shape", [(400, 6, 6), (400, 6, 6, 3)])
@pytest.mark.parametrize(
    ("change", "share"),
    [
        (lambda images: mirrored_at_random(rng(), images), 0.5),
        (lambda images: turned_at_random(rng(), images, 0.3), 0.3),
        (lambda images: speckled(rng(), images, 0.25, 0.2), 0.25),
        (lambda images: erased(rng(), images, 0.15), 0.15),
        (lambda images: tinted(rng(), images, 0.3), 1),
    ],
)
def test_a_change_meets_its_share_of_the_images_and_leaves_them_images(change, share, shape):
    images = rng(0).random(shape, np.float32)
    before, changed = images.copy(), change(images)
    assert np.array_equal(images, before)
    assert (changed.shape, changed.dtype) == (shape, np.float32)
    assert 0 <= changed.min() < changed.max() <= 1
    assert (changed != images).reshape(400, -1).any(axis=1).mean() == pytest.approx(share, abs=0.08)


def test_speckle_moves_no_pixel_further_than_its_opacity():
    assert 0.19 < speckled(rng(), np.zeros((200, 9, 9), np.float32), 1, 0.2).max() <= 0.2


@pytest.mark.parametrize("shape", [(8, 5, 5), (8, 6, 6, 3)])
def test_each_image_gets_its_own_orientation(shape):
    images = rng().random(shape, np.float32)
    turned = [np.rot90(image, n % 4) for n, image in enumerate(images)]
    expected = [*turned[:4], *(image[:, ::-1] for image in turned[4:])]
    assert np.array_equal(each_oriented(images, np.arange(8)), expected)


@pytest.mark.parametrize("edge", ["constant", "reflect"])
def test_a_shift_is_a_window_of_numpys_padding(edge):
    images, corners = rng().random((9, 6, 6, 3), np.float32), rng(1).integers(15, size=(2, 9))
    padded = np.pad(images, ((0, 0), (7, 7), (7, 7), (0, 0)), edge)
    expected = [image[y : y + 6, x : x + 6] for image, y, x in zip(padded, *corners, strict=True)]
    assert np.array_equal(shifted(rng(1), images, 7, edge), expected)


@given(seeds, st.integers(1, 30), st.integers(2, 25), st.integers(1, 5))
def test_new_characters_are_those_of_numpys_draws(seed, characters, ways, shots):
    """Stored runs are measured again from their seeds, so the compiled draws must not differ."""
    held = [rng(n).integers(256, size=(1 + n % 7, 9, 9), dtype=np.uint8) for n in range(characters)]
    random, classes = rng(seed), 8 * characters

    def some(class_):
        return oriented(to_floats(take(random, held[class_ // 8], shots)), class_ % 8)

    whole = min(math.ceil(ways * characters / (characters + 25)), classes)
    expected = [some(class_) for class_ in random.choice(classes, whole, replace=False)]
    while len(expected) < ways:
        pair = [some(class_) for class_ in random.choice(classes, 2, replace=False)]
        angle, (down, across) = random.uniform(0, 2 * np.pi), np.indices((9, 9)) - 4
        is_first = np.cos(angle) * down + np.sin(angle) * across > random.uniform(-2, 2)
        expected.append(np.where(is_first, *pair))
    ours = new_characters(compiled := rng(seed), held, ways, shots)
    assert np.array_equal(ours.images, np.concatenate(expected))
    assert compiled.random() == random.random()


def test_there_are_eight_orientations_and_the_first_is_upright():
    image = np.arange(9.0).reshape(1, 3, 3)
    assert np.array_equal(augment.oriented(image, 0), image)
    assert (
        len({augment.oriented(image, each).tobytes() for each in range(augment.ORIENTATIONS)}) == 8
    )


@pytest.mark.parametrize("orientation", range(augment.ORIENTATIONS))
def test_an_orientation_is_numpys_quarter_turns_and_then_a_mirror(orientation):
    images = np.arange(54.0).reshape(2, 3, 3, 3)
    turned = np.rot90(images, orientation % 4, axes=(1, 2))
    wanted = np.flip(turned, 2) if orientation >= 4 else turned
    assert np.array_equal(augment.oriented(images, orientation), wanted)
