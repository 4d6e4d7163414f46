"""Ordinary sets of images that are easy to misread: deep, copied, small, or split in other ways."""

import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import fedmeta
from fedmeta.config.sweeps import compose_sweep
from fedmeta.core.errors import ConfigError, DataError
from fedmeta.core.progress import Progress
from fedmeta.data.episodes import CleanEpisodes, halves
from fedmeta.data.layouts import arrange
from fedmeta.deployment.holdings import load_holdings
from fedmeta.deployment.kits import ClientSettings, Kit, KitData
from fedmeta.experiment.data import new_data

BRIEF = ["experiment=smoke", "attack=none", "data=folder", "federation.clients=2", "task.ways=2"]
BRIEF += ["task.shots=2", "eval.adapters=[class_means]", "eval.every=0"]


class Told(Progress):
    text = ""

    def warn(self, text):
        self.text += f"{text}\n"

    note = warn


def shades(kind, number):
    """Every other image is dim, so that a scale for each would part them."""
    return np.random.default_rng([kind, number]).random((16, 16)) * (0.45 if number % 2 else 0.6)


def write(root, pixels, kinds=range(12), count=6, suffix="png"):
    for kind in kinds:
        (root / f"c{kind:02}").mkdir(parents=True, exist_ok=True)
        for number in range(count):
            image = Image.fromarray(pixels(shades(kind, number)))
            image.save(root / f"c{kind:02}" / f"{number}.{suffix}")
    return root


def eight(values):
    return np.rint(255 * values).astype(np.uint8)


@pytest.fixture
def load(config_of):
    def load(root, *more):
        small = ["federation.clients=2", "task.ways=2", "task.shots=1", "data=folder"]
        config, data = new_data(config_of(*small, f"data.root={root}", *more), None, t := Told())
        return data.images, data.split_for(config), t.text

    return load


@pytest.mark.parametrize(
    ("white", "dtype"),
    [(255, "u2"), (1023, "u2"), (4095, "i4"), (65535, "u2"), (1, "f4"), (255, "f4"), (4095, "f4")],
)
def test_every_depth_gives_the_eight_bit_images(tmp_path, load, white, dtype):
    images, _, said = load(write(tmp_path, lambda v: (white * v).astype(dtype), suffix="tif"))
    expected = [[eight(shades(kind, n)) for n in range(6)] for kind in range(12)]
    assert np.abs(np.int16(images.images) - expected).max() <= 1
    assert f"{white} as white" in said


@pytest.mark.parametrize(("offset", "gain"), [(-1000, 4000), (0, 1e-3), (30_000, 500), (0, 1.7)])
def test_values_on_no_usual_scale_are_stretched_alike(tmp_path, load, offset, gain):
    images, _, _ = load(write(tmp_path, lambda v: np.float32(offset + gain * v), suffix="tif"))
    true = np.array([[shades(kind, n) for n in range(6)] for kind in range(12)])
    assert np.abs(np.array(images.images) - 255 * (true - true.min()) / np.ptp(true)).max() < 0.6


def test_values_that_are_not_finite_are_named(tmp_path, load):
    root = write(tmp_path / "a", np.float32, suffix="tif")
    Image.fromarray(np.full((16, 16), np.nan, np.float32)).save(root / "c03" / "hole.tif")
    with pytest.raises(DataError, match=r"hole\.tif: 256 of its values are not finite"):
        load(root)


def test_a_clients_training_and_held_out_folders_share_a_scale(tmp_path):
    write(tmp_path / "images", lambda v: np.uint16(1023 * v), range(2))
    write(tmp_path / "dim", lambda v: np.uint16(1023 * v.T / 3), range(2))
    shutil.copy(tmp_path / "images/c00/0.png", tmp_path / "dim/c00/copy.png")
    data = KitData(drawings=False)
    kit = Kit(tmp_path, ClientSettings(1, 0, "localhost", 1, "0" * 64, heldout="dim", data=data))
    held = load_holdings(kit, told := Told(), (16, 16)).data
    assert np.mean(held.classes) == pytest.approx(3 * np.mean(held.heldout), rel=0.02)
    assert "1 of the images" in told.text


@pytest.mark.slow
def test_classify_reads_examples_and_new_images_on_one_scale(tmp_path):
    places = [f"data.root={write(tmp_path / 'set', eight)}", f"out={tmp_path / 'run'}"]
    trained = fedmeta.run([*BRIEF, *places], quiet=True)
    found = []
    for name, pixels in (("8", eight), ("16", lambda v: eight(v).astype(np.uint16) * 257)):
        examples = write(tmp_path / name, pixels, range(3))
        new = write(tmp_path / f"new{name}", lambda v, save=pixels: save(v / 4), range(2), 2)
        checkpoint = trained.folder / "checkpoints" / "clean.safetensors"
        labelled = fedmeta.classify(checkpoint, examples, new, steps=2, quiet=True)
        found.append([each.probabilities for each in labelled])
    assert found[0] == found[1]


@pytest.mark.parametrize(
    ("paths", "test", "classes", "said"),
    [
        ("train/a train/b test/c test/d samples", "cd", "abcd", "no part of its split: samples"),
        ("train/a train/b test/c test/d extra/e", "cd", "abcd", "no part of its split: extra"),
        ("seg_train/a seg_train/b seg_test/c seg_test/d", "cd", "abcd", ""),
        ("base/a base/b val/e val/f novel/c novel/d", "cd", "abcd", ""),
        ("MetaTrain/a MetaTrain/b TestSet/c TestSet/d", "cd", "abcd", ""),
        ("images_background/a images_evaluation/c images_evaluation/d", "cd", "acd", ""),
        ("a/train b/train c/test d/test", "cd", "abcd", ""),
        ("train/a train/b test", "", "ab", "not sorted into classes: test"),
        ("train/a train/b test1/unknown val/c val/d", "cd", "abcd", "classes: test1"),
        ("train/a train/b test/b test/c", "", "abc", "both have b"),
        ("train/a train/b test/A test/c", "Ac", "Aabc", "named almost as"),
        ("a b test", "", ["a", "b", "test"], "ordinary folders: test"),
        ("x/train/a x/test/b c", "", ["c", "x/test/b", "x/train/a"], "folders: test, train"),
        ("seg_train/seg_train/a seg_test/seg_test/a seg_test/seg_test/b", "", "ab", "both have a"),
        ("a/train_images c/test_images d/test_images", "cd", "acd", ""),
        ("Trainingset/a base_test/c base_test/d Tests/e Tests/f", "cdef", "acdef", ""),
        ("a test_images", "", ["a", "test_images"], "ordinary folders: test_images"),
        ("bus train", "", ["bus", "train"], ""),
    ],
)
def test_a_split_is_kept_or_the_doubt_is_named(paths, test, classes, said):
    layout = arrange({path: [1, 2] for path in paths.split()}, "here", False, told := Told())
    assert (list(layout.test), list(layout.classes)) == (list(test), list(classes))
    assert said in told.text
    assert bool(said) == bool(told.text)


def everything(split):
    parts = [*split.meta_test, *(x for c in split.clients for x in (*c.classes, *c.heldout))]
    reserved = [*split.targets, *split.backdoor]
    parts += [x for each in reserved for x in (each.benign, each.attacker, each.heldout)]
    return [image.tobytes() for part in parts for image in part]


def test_each_image_is_dealt_once_however_it_was_copied(tmp_path, load):
    write(tmp_path / "train", eight)
    write(tmp_path / "test", eight, suffix="bmp")
    shutil.copy(tmp_path / "train/c00/0.png", tmp_path / "train/c01/misfiled.png")
    _, split, said = load(tmp_path)
    assert len(everything(split)) == len(set(everything(split))) == 72
    assert "73 of the images" in said
    assert "1 of them copy an image of another class" in said


def test_clients_may_share_images_and_the_meta_test_has_each_once(tmp_path, load):
    for client in "ab":
        write(tmp_path / client, eight)
    _, split, _ = load(tmp_path, "data.partition=folders")
    assert {len(each) for each in split.meta_test} == {6}
    assert {len(each) for client in split.clients for each in client.classes} == {5}
    assert len(split.targets[0].benign) == 4


def test_resaved_copies_are_counted_and_a_class_of_one_image_is_refused(tmp_path, load):
    assert "copies of others" not in load(write(tmp_path, eight))[2]
    Image.open(tmp_path / "c02/0.png").save(tmp_path / "c02/0.jpg", quality=85)
    assert "1 of the images" in (said := load(tmp_path)[2])
    assert "They are in c02." in said
    for number in range(1, 6):
        shutil.copy(tmp_path / "c05/0.png", tmp_path / f"c05/{number}.png")
    with pytest.raises(DataError, match="c05 needs 2 images or more, and has 1 once copies"):
        load(tmp_path)


@given(st.lists(st.integers(1, 12), min_size=2, max_size=4), st.integers(2, 11))
def test_an_episodes_halves_share_no_image(sizes, shots):
    rng = np.random.default_rng(0)
    classes = [rng.integers(256, size=(size, 4, 4), dtype=np.uint8) for size in sizes]
    support, queries = halves(CleanEpisodes(classes, len(sizes), shots, 1)(rng))
    assert not {*map(bytes, support.images)} & {*map(bytes, queries.images)}
    assert len(support.labels) == len(sizes) * (shots // 2)
    assert len(queries.labels) == sum(size > 1 for size in sizes) * (shots - shots // 2)


def test_a_client_with_nothing_to_ask_about_is_refused(tmp_path, load):
    write(tmp_path, eight, count=2)
    write(tmp_path, eight, range(2), 3)
    with pytest.raises(ConfigError, match="needs two training images of a class"):
        load(tmp_path, "algorithm=prototypical", "task.shots=2")


def test_folders_are_swept_unless_the_comma_is_in_a_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a", "b", "c,d"):
        (tmp_path / name).mkdir()
    for value, roots in (("a,b", ["a", "b"]), ("c,d", ["c,d"]), ("a,gone", ["a", "gone"])):
        jobs = compose_sweep(["data=folder", f"data.root={value}"])
        assert [job.config.data.root for job in jobs] == roots
