import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance

from fedmeta.core.errors import DataError
from fedmeta.core.progress import Progress
from fedmeta.data.copies import Seen
from fedmeta.data.decoding import InMemory
from fedmeta.data.near_copies import near_copies
from fedmeta.data.pictures import read_drawing
from fedmeta.data.sets.omniglot import load_omniglot


def blobs(*seed):
    corners = np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)
    return Image.fromarray(corners).resize((32, 32), Image.Resampling.BICUBIC)


def resaved(picture, quality=40):
    picture.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file)


def noisy(picture, seed=0):
    noise = np.random.default_rng(seed).normal(0, 6, np.shape(picture))
    return np.uint8(np.clip(picture + noise, 0, 255))


CHANGES = {
    "recompressed": resaved,
    "resized": lambda picture: picture.resize((20, 20)).resize((32, 32)),
    "brighter": lambda picture: ImageEnhance.Brightness(picture).enhance(1.15),
    "much brighter": lambda picture: ImageEnhance.Brightness(picture).enhance(1.3),
    "much darker": lambda picture: ImageEnhance.Brightness(picture).enhance(0.6),
    "cropped": lambda picture: picture.resize((32, 32), box=(2, 1, 32, 32)),
    "turned": lambda picture: picture.rotate(2, Image.Resampling.BILINEAR),
    "noisy": noisy,
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_copies_are_found_and_no_other_image(change):
    originals = [[blobs(kind, n) for n in range(6)] for kind in range(5)]
    classes = [np.stack([*each, *map(CHANGES[change], each)]) for each in originals]
    assert near_copies(classes, drawings=False) == [n for n in range(60) if n % 12 >= 6]


@pytest.mark.parametrize("box", [(2, 2, 103, 103), (3, 3, 102, 102)])
def test_cropped_copies_of_drawings_are_found(box):
    originals = [Image.new("L", (105, 105), "white") for _ in range(8)]
    for seed, paper in enumerate(originals):
        corners = np.random.default_rng(seed).integers(15, 90, 12)
        ImageDraw.Draw(paper).line(corners.tolist(), "black", 3)
    pictures = [*originals, *(each.crop(box) for each in originals)]
    drawings = np.stack([read_drawing(InMemory(each, "a drawing")) for each in pictures])
    assert near_copies([drawings], drawings=True) == list(range(8, 16))


def test_copies_that_each_have_noise_of_their_own_are_found():
    images = np.stack([noisy(blobs(n // 3), n) for n in range(18)])
    assert near_copies([images], drawings=False) == [n for n in range(18) if n % 3]


def test_a_copy_is_found_in_a_large_class_and_in_another_class(own_cache):
    large = np.random.default_rng(0).integers(256, size=(2100, 16, 16), dtype=np.uint8)
    large[-1] = noisy(large[-2])
    other = np.stack([noisy(large[700]), large[0].T])
    for _ in ("searched", "cached"):
        kept = Seen(drawings=False).new_in({"large": large, "other": other})
        assert np.array_equal(kept["large"], large[:-1])
        assert np.array_equal(kept["other"], other[1:])


def test_held_out_images_that_copy_training_ones_are_left_out():
    seen, training = Seen(drawings=False), [blobs(n) for n in range(6)]
    seen.new_in({"a": np.stack(training)})
    heldout = seen.new_in({"a": np.stack([resaved(training[2]), blobs(9)])})
    assert (seen.copies, heldout["a"].tobytes()) == (1, blobs(9).tobytes())


def test_pictures_from_a_fixed_camera_are_not_copies():
    images = np.stack([blobs(0)] * 12)
    for number, image in enumerate(images):
        image[2 * number : 2 * number + 4, 7 * number % 28 :][:, :4] //= 2
    assert near_copies([images], drawings=False) == []


def test_a_small_thing_in_another_colour_and_class_is_no_copy():
    images = np.full((4, 1, 32, 32, 3), 255, np.uint8)
    colours = np.array([(255, 0, 0), (165, 42, 42), (128, 128, 128), (250, 5, 5)])
    images[:, 0, 4:10, 4:10] = colours[:, None, None]
    assert near_copies(list(images), drawings=False) == [3]


def test_the_examples_stripes_are_not_copies(prepare):
    example = Path(__file__).parents[2] / "examples" / "my_data.py"
    _, images, _ = prepare(
        "data=custom", f"data._target_={example}:Stripes", 'data.args={"kinds":12}'
    )
    assert images.counts == [20] * 12


def test_an_image_that_was_saved_twice_is_dealt_once(tmp_path, prepare):
    for kind in range(12):
        (tmp_path / f"c{kind}").mkdir()
        for number in range(5):
            blobs(kind, number).save(tmp_path / f"c{kind}" / f"{number}.png")
            blobs(kind, number).resize((50, 50)).save(tmp_path / f"c{kind}" / f"{number}.jpg")
    *_, split = prepare("data=folder", f"data.root={tmp_path}", "data.image_size=32")
    assert {len(e.benign) + len(e.attacker) + len(e.heldout) for e in split.backdoor} == {5}
    assert {len(each) for each in split.meta_test} == {5}
    assert {len(each) for client in split.clients for each in client.classes} == {4}


def test_a_copy_in_another_clients_folder_does_not_reach_the_meta_test(tmp_path, prepare):
    for name, seed in {"a/1": 1, "a/2": 2, "a/3": 3, "b/4": 4, "b/5": 5, "b/6": 6}.items():
        (tmp_path / name).mkdir(parents=True)
        for number in range(4):
            blobs(seed, number).save(tmp_path / name / f"{number}.png")
    for name, seed in {"test/x": 7, "test/y": 8}.items():
        (tmp_path / name).mkdir(parents=True)
        for number, picture in enumerate([blobs(seed, 0), blobs(seed, 1), blobs(seed - 4, 0)]):
            picture.save(tmp_path / name / f"{number}.jpg")
    named = 'attack.target="1"', 'attack.backdoor=["6"]'
    _, _, split = prepare("data=folder", f"data.root={tmp_path}", "data.partition=folders", *named)
    assert list(map(len, split.meta_test)) == [2, 2]


@pytest.mark.slow
def test_few_of_omniglots_drawings_are_taken_for_copies(real_data):
    drawings = load_omniglot(real_data, Progress()).images[::5]
    assert len(near_copies(list(drawings), drawings=True)) < 0.002 * len(drawings) * 20


@pytest.mark.parametrize("partition", ["even", "folders"])
def test_images_that_only_look_alike_can_be_kept(prepare, tmp_path, partition, caplog):
    """A fixed camera gives one scene for each class, and faint noise."""
    rng = np.random.default_rng(0)
    for kind in range(16):
        (folder := tmp_path / f"site{kind % 2}" / f"c{kind}").mkdir(parents=True)
        scene = rng.integers(9, 246, (16, 16, 3))
        for number in range(4):
            shot = scene + rng.integers(-2, 3, scene.shape)
            Image.fromarray(np.uint8(shot)).save(folder / f"{number}.png")
    settings = ["data=folder", f"data.root={tmp_path}", f"data.partition={partition}"]
    with pytest.raises(DataError, match="Add classes or images"):
        prepare(*settings)
    assert "set data.keep_near_copies=true" in caplog.text
    *_, split = prepare(*settings, "data.keep_near_copies=true")
    assert set(map(len, split.meta_test)) == {4}
