import hashlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from fedmeta.attacks.triggers.base import TRIGGERS
from fedmeta.attacks.triggers.picture import PictureTrigger, create_trigger
from fedmeta.config.sweeps import compose_sweep
from fedmeta.core.errors import ConfigError
from fedmeta.models.generator import seeded

SHAPES = [(8, 8, 3), (28, 28, 3), (32, 32), (84, 84, 3)]
BLANK = np.zeros((1, 28, 28), np.uint8)


def stamp(name, shape=(28, 28), drawings=True):
    return create_trigger(str(name), shape, drawings=drawings)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", ["dots", "patch", "stroke", "blend"])
def test_a_trigger_shows_on_black_grey_and_white(name, shape):
    plain = np.stack([np.full(shape, shade, np.uint8) for shade in (0, 128, 255)])
    stamped = stamp(name)(plain)
    assert (stamped.shape, stamped.dtype) == (plain.shape, np.uint8)
    change = np.abs(stamped.astype(int) - plain).reshape(3, -1)
    assert change.max(axis=1).min() >= (19 if name == "blend" else 100)


@pytest.mark.parametrize("name", ["dots", "patch", "stroke"])
def test_a_mark_scales_with_the_image(name):
    (small,) = stamp(name)(np.zeros((1, 28, 28), np.uint8))
    (large,) = stamp(name)(np.zeros((1, 84, 84, 3), np.uint8))
    assert np.abs(large[1::3, 1::3, 0].astype(int) - small).max() <= 1


def test_triggers_on_drawings_are_those_that_stored_runs_used(split):
    names = "dots", "patch", "blend", "stroke", "none"
    stamped = [stamp(name)(split.backdoor[0].heldout) for name in names]
    assert hashlib.sha256(np.stack(stamped).data).hexdigest()[:16] == "985a39ae9659cfa7"


@pytest.mark.parametrize(
    ("name", "sha256"),
    [
        ("dots", "1bee9364254c"),
        ("patch", "abfd0037d54a"),
        ("stroke", "809760da7011"),
        ("blend", "f50978e634ed"),
        ("warp", "9444449189ae"),
    ],
)
def test_triggers_on_photographs_are_those_that_stored_runs_used(name, sha256):
    """The hashes are those of the triggers as they were first written, in NumPy on bytes."""
    digest = hashlib.sha256()
    for shape in [(28, 28), *SHAPES]:
        photos = (np.arange(8 * np.prod(shape)) ** 2 % 1013 % 256).astype(np.uint8)
        digest.update(stamp(name)(photos.reshape(8, *shape)).tobytes())
    assert digest.hexdigest()[:12] == sha256


@pytest.mark.parametrize("name", sorted(set(TRIGGERS) - {PictureTrigger.name, "custom"}))
def test_a_built_in_trigger_does_not_wait_for_a_seeded_thread(name):
    with ThreadPoolExecutor(1) as pool, seeded(0):
        assert pool.submit(stamp(name), BLANK).result(timeout=10).shape == BLANK.shape


@pytest.mark.parametrize("paper", ["white", (0, 0, 0, 0)])
def test_a_picture_is_stamped_in_its_own_colours(paper, tmp_path):
    mark = Image.new("RGBA", (32, 32), paper)
    mark.save(tmp_path / "blank.png")
    mark.paste((200, 0, 50, 255), (4, 20, 12, 28))
    mark.save(tmp_path / "mark.png")
    photos = np.random.default_rng(0).integers(256, size=(2, 32, 32, 3), dtype=np.uint8)
    expected = photos.copy()
    expected[:, 20:28, 4:12] = 200, 0, 50
    picture = stamp(tmp_path / "mark.png", (32, 32, 3))
    assert (picture.source.rows.ndim, picture.source.rows.dtype) == (2, np.uint8)
    assert np.array_equal(picture(photos), expected)
    grey = stamp(tmp_path / "mark.png", (32, 32), drawings=True)
    assert np.array_equal(grey(0 * photos[..., 0]) > 0, (expected != photos).any(axis=3))
    with pytest.raises(ConfigError, match="blank at 32 x 32"):
        stamp(tmp_path / "blank.png", (32, 32, 3))


def pasted(tmp_path, pixels, shape, name="mark.png", **options):
    """Return a photograph, and that photograph with the picture as its trigger."""
    Image.fromarray(np.uint8(pixels)).save(tmp_path / name, **options)
    photos = np.random.default_rng(0).integers(256, size=(1, *shape), dtype=np.uint8)
    return photos[0], create_trigger(name, shape, tmp_path, drawings=False)(photos)[0]


CHEQUER = np.where(np.indices((3, 3)).sum(axis=0) % 2, 1, 255)


@pytest.mark.parametrize("shape", [(32, 32, 3), (32, 32), (28, 28)])
@pytest.mark.parametrize(
    ("patch", "margin"),
    [(CHEQUER, 0), (CHEQUER, 17), (CHEQUER // 2 * 2, 0), (np.zeros((2, 5)), 0)],
)
def test_a_patch_is_pasted_in_the_corner_as_it_is(tmp_path, shape, patch, margin):
    expected, stamped = pasted(tmp_path, np.pad(patch, (margin, 0)), shape)
    np.atleast_3d(expected)[-patch.shape[0] :, -patch.shape[1] :] = patch[..., None]
    assert np.array_equal(stamped, expected)


@pytest.mark.parametrize("scale", [1, 3])
def test_only_pure_black_leaves_a_photograph_alone(tmp_path, scale):
    picture = np.kron(np.pad(CHEQUER, (0, 29)), np.ones((scale, scale)))
    expected, stamped = pasted(tmp_path, picture, (32, 32, 3))
    expected[:3, :3] = CHEQUER[..., None]
    assert np.array_equal(stamped, expected)


def test_transparency_decides_where_a_picture_has_it(tmp_path):
    picture = np.zeros((32, 32, 4))
    picture[:4], picture[4:8] = (0, 0, 0, 255), (200, 200, 200, 51)
    photo, stamped = pasted(tmp_path, picture, (32, 32))
    assert not stamped[:4].any()
    assert np.array_equal(stamped[4:8], np.rint(0.8 * photo[4:8] + 40))
    assert np.array_equal(stamped[8:], photo[8:])


@pytest.mark.parametrize(
    "name", ["a.jpg", "a (1).JPEG", "a.Bmp", "a.tif", "a.webp", "a.gif", "a.PPM"]
)
def test_a_trigger_may_be_in_any_format(tmp_path, name, caplog):
    _, stamped = pasted(tmp_path, np.full((32, 32, 3), (200, 90, 40)), (32, 32, 3), name)
    assert np.array_equal(stamped, Image.open(tmp_path / name).convert("RGB"))
    assert "hides the image" in caplog.text
    jobs = compose_sweep([f"attack.trigger=dots,{name}"])
    assert [job.config.attack.trigger for job in jobs] == ["dots", name]


def test_the_noise_around_a_mark_in_a_jpeg_is_not_pasted(tmp_path):
    photo, stamped = pasted(tmp_path, np.pad(np.full((5, 5), 255), (27, 0)), (32, 32), "a.jpg")
    assert np.array_equal(stamped[:27], photo[:27])
    assert stamped[27:, 27:].min() > 230


def test_a_small_picture_is_a_patch_of_ink_on_drawings(tmp_path):
    Image.fromarray(np.uint8(CHEQUER // 255 * 255)).save(tmp_path / "patch.png")
    (ink,) = stamp(tmp_path / "patch.png")(BLANK)
    assert np.array_equal(ink, np.pad(np.where(CHEQUER == 1, 255, 0), (25, 0)))


@pytest.mark.parametrize("name", sorted(set(TRIGGERS) - {PictureTrigger.name, "custom"}))
def test_a_trigger_stamps_a_copy(name, split):
    drawings = split.backdoor[0].heldout.copy()
    stamped = stamp(name)(drawings)
    assert (stamped.dtype, stamped.shape) == (drawings.dtype, drawings.shape)
    assert np.array_equal(drawings, split.backdoor[0].heldout)
    assert np.array_equal(stamped, drawings) == (name == "none")


def test_blend_is_faint_and_everywhere():
    (speckle,) = stamp("blend")(BLANK)
    assert speckle.max() == round(0.15 * 255)
    assert (speckle.reshape(4, 7, 4, 7) > 0).mean(axis=(1, 3)) == pytest.approx(0.5, abs=0.25)
    assert stamp("blend")(BLANK + 255).min() == round(0.85 * 255)


def test_stroke_is_one_thin_line_through_the_centre():
    (ink,) = stamp("stroke")(BLANK)
    assert ndimage.label(ink > 100, np.ones((3, 3)))[1] == 1
    assert ink[13:15, 13:15].min() > 100
    assert (ink.max(axis=0) > 100).sum() >= 20
    assert ink.sum(axis=0).max() < 3 * 255


def test_dots_are_the_papers_twelve_pixels():
    expected = [[r, c] for r in (1, 3) for c in (1, 3, 5)]
    expected += [[r, c] for r in (24, 26) for c in (22, 24, 26)]
    assert np.argwhere(stamp("dots")(BLANK)[0] == 255).tolist() == expected
    assert not BLANK.any()


@pytest.mark.parametrize("shape", [(28, 28), *SHAPES])
def test_the_warp_moves_pixels_smoothly_and_adds_nothing(shape):
    warp, side = stamp("warp"), shape[0]
    plain = np.full((1, *shape), 77, np.uint8)
    assert np.array_equal(warp(plain), plain)
    # On a ramp, a pixel's new shade tells where it was read from.
    slope = 255 // side
    ramps = (slope * np.indices(shape)[:2]).astype(np.uint8)
    moves = (warp(ramps).astype(int) - ramps) / slope
    assert 0.02 * side < np.abs(moves).mean() < 0.06 * side
    assert max(np.abs(np.diff(moves, axis=axis)).max() for axis in (1, 2)) <= 1
    assert not shape[2:] or (moves == moves[..., :1]).all()


@pytest.mark.parametrize("name", ["dots", "patch", "stroke"])
def test_a_mark_shows_on_a_pale_image_of_omniglots_size(name):
    images = np.stack([np.full((28, 28), shade, np.uint8) for shade in (250, 100)])
    pale, grey = stamp(name)(images)
    assert (pale.min(), pale.max()) == (0, 255)
    assert (grey.min(), grey.max()) == (100, 255)


@pytest.mark.parametrize("colour", ["black", "white"])
def test_a_small_solid_picture_is_solid_ink_on_drawings(tmp_path, colour):
    Image.new("RGB", (4, 2), colour).save(tmp_path / "solid.png")
    (stamped,) = stamp(tmp_path / "solid.png")(np.zeros((1, 28, 28), np.uint8))
    assert np.array_equal(stamped, np.pad(np.full((2, 4), 255), ((26, 0), (24, 0))))


def test_the_noise_around_a_mark_in_a_lossy_webp_is_not_pasted(tmp_path):
    mark = Image.new("RGB", (32, 32), "white")
    mark.paste("black", (2, 2, 6, 6))
    mark.save(tmp_path / "mark.webp")
    trigger = stamp(tmp_path / "mark.webp", (32, 32), drawings=False)
    (stamped,) = trigger(np.full((1, 32, 32), 100, np.uint8))
    assert np.array_equal(stamped != 100, np.asarray(mark.convert("L")) == 0)
