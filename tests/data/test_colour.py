"""Triggers and defences on photographs, and at other sizes."""

import hashlib
from dataclasses import replace

import numpy as np
import pytest
from fedmeta.adapters.pruning import prune
from PIL import Image

from fedmeta.adapters.sanitizer import Sanitizer, distil, sample_lesson
from fedmeta.attacks import triggers
from fedmeta.attacks.contamination import contaminated
from fedmeta.config.schema import PruningConfig
from fedmeta.data.augment import shifted, spliced, warped
from fedmeta.errors import ConfigError
from fedmeta.learning.choice import create_engine, fastest_engine
from fedmeta.learning.models.conv4 import Conv4

SHAPES = [(8, 8, 3), (28, 28, 3), (32, 32), (84, 84, 3)]
rng = np.random.default_rng


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", ["dots", "patch", "stroke", "blend"])
def test_a_trigger_shows_on_black_grey_and_white(name, shape):
    plain = np.stack([np.full(shape, shade, np.uint8) for shade in (0, 128, 255)])
    stamped = triggers.TRIGGERS[name](plain)
    assert (stamped.shape, stamped.dtype) == (plain.shape, np.uint8)
    change = np.abs(stamped.astype(int) - plain).reshape(3, -1)
    assert change.max(axis=1).min() >= (19 if name == "blend" else 100)


@pytest.mark.parametrize("name", ["dots", "patch", "stroke"])
def test_a_mark_scales_with_the_image(name):
    (small,) = triggers.TRIGGERS[name](np.zeros((1, 28, 28), np.uint8))
    (large,) = triggers.TRIGGERS[name](np.zeros((1, 84, 84, 3), np.uint8))
    assert np.abs(large[1::3, 1::3, 0].astype(int) - small).max() <= 1


def test_triggers_on_drawings_are_those_that_stored_runs_used(split):
    stamped = [trigger(split.backdoor[0].heldout) for trigger in triggers.TRIGGERS.values()]
    assert hashlib.sha256(np.stack(stamped).data).hexdigest()[:16] == "985a39ae9659cfa7"


@pytest.mark.parametrize("paper", ["white", (0, 0, 0, 0)])
def test_a_picture_is_stamped_in_its_own_colours(paper, tmp_path):
    mark = Image.new("RGBA", (32, 32), paper)
    mark.save(tmp_path / "blank.png")
    mark.paste((200, 0, 50, 255), (4, 20, 12, 28))
    mark.save(tmp_path / "mark.png")
    photos = rng(0).integers(256, size=(2, 32, 32, 3), dtype=np.uint8)
    expected = photos.copy()
    expected[:, 20:28, 4:12] = 200, 0, 50
    picture = triggers.read_stamp(tmp_path / "mark.png", (32, 32, 3))
    assert (picture.ndim, picture.dtype) == (2, np.uint8)
    assert np.array_equal(triggers.stamp(picture)(photos), expected)
    grey = triggers.stamp(triggers.read_stamp(tmp_path / "mark.png", (32, 32)))
    assert np.array_equal(grey(0 * photos[..., 0]) > 0, (expected != photos).any(axis=3))
    with pytest.raises(ConfigError, match="blank at 32 x 32"):
        triggers.read_stamp(tmp_path / "blank.png", (32, 32, 3))


def test_a_trigger_that_hardly_shows_is_warned_of(prepare, tmp_path, caplog):
    for n in range(40):
        (tmp_path / str(n % 10)).mkdir(exist_ok=True)
        Image.new("L", (28, 28), 255 - n % 10).save(tmp_path / str(n % 10) / f"{n}.png")
    prepare("data=folder", f"data.root={tmp_path}", "data.image_size=32")
    assert not caplog.text
    prepare("data=folder", f"data.root={tmp_path}")
    assert "attack.trigger=dots hardly shows" in caplog.text


@pytest.mark.parametrize(
    "change",
    [
        lambda images: shifted(rng(1), images, 2),
        lambda images: warped(rng(1), images, 0.2, 2),
        lambda images: spliced(rng(1), images, 1 - images),
    ],
)
def test_each_channel_is_changed_as_a_grey_image_is(change):
    images = rng(0).random((4, 19, 19, 3), np.float32)
    expected = np.stack([change(images[..., channel]) for channel in range(3)], axis=3)
    assert np.array_equal(change(images), expected)


def test_the_sanitizer_and_pruning_work_in_colour(photo):
    own = [np.stack([photo(f"{n}/{k}") for k in range(4 + n)]) for n in range(6)]
    lesson = sample_lesson(rng(0), own, Sanitizer(distortion=0, shift=0, batch_size=200))
    shown = {np.rint(255 * image).astype(np.uint8).tobytes() for image in lesson.images}
    everything = np.concatenate(own)
    assert shown & {image.tobytes() for image in everything}
    assert not shown & {image.tobytes() for image in everything[:, :, ::-1]}

    model = Conv4(3, image_size=20, channels=3)
    engine, weights = create_engine(fastest_engine(model), model), model.initialize(rng(0))
    start, student = (distil(engine, weights, own, rng(1), Sanitizer(n)) for n in (0, 2))
    assert np.isfinite(student).all()
    assert (
        (model.tensors(student - start)["embedding.0.conv.weight"] != 0).any(axis=(0, 2, 3)).all()
    )
    pruned = prune(engine, weights, own, rng(0), PruningConfig(accuracy_drop=1))
    assert np.count_nonzero(model.tensors(pruned)["embedding.3.norm.weight"]) == 1


def test_contamination_takes_classes_of_any_size(split):
    backdoor = [
        replace(each, attacker=each.attacker[:n]) for n, each in enumerate(split.backdoor, 1)
    ]
    target = replace(split.targets[0], benign=split.targets[0].benign[:6])
    dirty = contaminated(replace(split, targets=[target], backdoor=backdoor), triggers.none, 9)
    expected = [*(each.attacker[0] for each in backdoor), *(b.attacker[1] for b in backdoor[1:3])]
    assert np.array_equal(dirty.targets[0].benign, expected)
