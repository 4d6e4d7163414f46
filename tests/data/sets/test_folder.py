import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from fedmeta.config.sections import DataConfig
from fedmeta.core.errors import ConfigError, DataError, FedmetaError
from fedmeta.core.progress import Progress
from fedmeta.data import forms, labelled
from fedmeta.data.folders import read_classes
from fedmeta.data.pictures import read_photo
from fedmeta.data.sets.base import DATA_SETS
from fedmeta.experiment.data import new_data

NAMES = [f"class{n:02}" for n in range(12)]


@pytest.fixture
def root(tmp_path, write_classes):
    return write_classes(tmp_path / "set", NAMES)


def load(root, **settings):
    data = DataConfig(name="folder", root=str(root), **settings)
    return DATA_SETS.build(data).load(data, Progress())[0]


def turned_with_exif(picture, path):
    exif = Image.Exif()
    exif[0x0112] = 6
    picture.rotate(90, expand=True).save(path, "PNG", exif=exif)


WAYS = {
    "bmp": (0, lambda picture, path: picture.save(path, "BMP")),
    "webp": (0, lambda picture, path: picture.save(path, "WEBP", lossless=True)),
    "opaque alpha": (0, lambda picture, path: picture.convert("RGBA").save(path, "PNG")),
    "cmyk": (0, lambda picture, path: picture.convert("CMYK").save(path, "TIFF")),
    "exif": (0, turned_with_exif),
    "palette": (6, lambda picture, path: picture.save(path, "GIF")),
    "large jpeg": (2, lambda picture, path: picture.resize((900, 600)).save(path, "JPEG")),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_photo_reads_the_same_however_it_was_saved(way, photo, tmp_path):
    (tolerance, save), picture = WAYS[way], photo("cat", (60, 40))
    save(picture, tmp_path / "saved")
    expected = np.asarray(picture.resize((30, 30), Image.Resampling.LANCZOS), int)
    assert np.abs(read_photo(tmp_path / "saved", (30, 30, 3)) - expected).mean() <= tolerance


def test_transparency_is_white_and_sixteen_bits_are_scaled(tmp_path):
    Image.new("RGBA", (9, 9), (255, 0, 0, 51)).save(tmp_path / "clear.png")
    assert read_photo(tmp_path / "clear.png", (8, 8, 3))[4, 4].tolist() == [255, 204, 204]
    Image.fromarray(np.full((9, 9), 100 * 257, np.uint16)).save(tmp_path / "deep.png")
    assert (read_photo(tmp_path / "deep.png", (8, 8)) == 100).all()


def test_a_folder_as_people_keep_it_gives_the_clean_folders_images(root, tmp_path, photo, caplog):
    (root / "class00").rename(root / "caf\xe9 猫")
    kept = shutil.copytree(root, tmp_path / "unpacked" / "set")
    (kept / "caf\xe9 猫").rename(kept / "cafe\u0301 猫")
    (kept / "class01/0.png").rename(kept / "class01/0.PNG")
    turned_with_exif(photo("class02/1"), kept / "class02/1.png")
    (kept / "class03/2.png").unlink()
    photo("class03/2").save(kept / "class03/2.bmp")
    for litter in (".DS_Store", "class04/._0.png", "class04/Thumbs.db", "../__MACOSX/set/a/0.png"):
        (kept / litter).parent.mkdir(parents=True, exist_ok=True)
        (kept / litter).write_bytes(b"\0")
    assert load(kept).sha256 == load(kept.parent).sha256 == load(root).sha256
    assert np.array_equal(load(root).images[5][3], photo("class05/3"))
    assert not caplog.text
    photo("cover").save(kept / "cover.jpg")
    assert load(kept).sha256 == load(root).sha256
    assert "cover.jpg" in caplog.text


@pytest.mark.parametrize(
    ("kind", "sizes", "settings", "shape", "drawings"),
    [
        ("colour", [(32, 32)], {}, (32, 32, 3), False),
        ("colour", [(300, 200), (120, 160)], {}, (84, 84, 3), False),
        ("colour", [(8, 8)], {}, (16, 16, 3), False),
        ("colour", [(32, 32)], {"channels": 1, "image_size": 20}, (20, 20), False),
        ("grey", [(48, 48)], {}, (48, 48), False),
        ("ink", [(105, 105), (90, 100)], {}, (28, 28), True),
        ("ink", [(56, 56)], {}, (56, 56), True),
        ("ink", [(56, 56)], {"drawings": False}, (56, 56), False),
        ("ink", [(28, 28)], {"channels": 3}, (28, 28, 3), False),
    ],
)
def test_the_form_is_judged_from_the_images_unless_it_is_set(
    kind, sizes, settings, shape, drawings, photo, images, tmp_path
):
    (tmp_path / "a").mkdir()
    for n, size in enumerate(sizes * 4):
        ink = Image.fromarray(255 - images.images[n, 0]).resize(size).convert("RGB")
        colour = photo(str(n), size)
        picture = {"colour": colour, "grey": colour.convert("L"), "ink": ink}[kind]
        picture.save(tmp_path / "a" / f"{n}.jpg")
    found = load(tmp_path, **settings)
    assert (found.shape, found.drawings) == (shape, drawings)
    if kind == "ink":
        assert (np.median(found.images[0]) < 20) == drawings


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda file: file.write_text("text"), r"class07/1\.png: it is not an image"),
        (lambda file: file.write_bytes(file.read_bytes()[:90]), r"class07/1\.png: .*truncated"),
        (lambda file: file.with_name("9.png").symlink_to("gone"), r"class07/9\.png: No such"),
        (lambda file: [p.unlink() for p in file.parent.glob("[1-3]*")], "class07 has 1"),
        (lambda file: [p.unlink() for p in file.parent.iterdir()], "class07 has no images"),
        (lambda file: shutil.rmtree(file.parents[1]), "does not exist"),
    ],
)
def test_damage_is_named_even_after_caching(root, damage, cause):
    load(root)
    damage(root / "class07" / "1.png")
    with pytest.raises(DataError, match=cause):
        load(root)


def test_images_past_the_memory_limit_are_refused(root, monkeypatch):
    monkeypatch.setattr(forms, "MOST_BYTES", 48 * 20 * 20 * 3 - 1)
    with pytest.raises(DataError, match=r"48 colour photographs at 20 x 20 .*data\.image_size"):
        load(root)


def test_settling_is_idempotent_and_a_command_reads_its_files_once(root, prepare, monkeypatch):
    config, images, _ = prepare("data=folder", f"data.root={root}")
    data = config.data
    assert (data.image_size, data.channels, data.drawings, data.rotations) == (20, 3, False, False)
    monkeypatch.setattr(labelled, "read_labelled", None)
    again, same = new_data(config, None, progress := Progress())
    assert (again, same.sha256) == (config, images.sha256)
    monkeypatch.setattr("fedmeta.data.sets.folder.list_files", None)
    _, shared = new_data(replace(config, seed=1), None, progress)
    first, second = (each.split_for(config).meta_test[0] for each in (same, shared))
    assert shared.images is same.images
    assert np.shares_memory(first, second)


def test_an_edited_image_is_read_again(root, prepare, photo):
    _, before, _ = prepare("data=folder", f"data.root={root}")
    photo("new").save(root / "class00" / "0.png")
    _, after, _ = prepare("data=folder", f"data.root={root}")
    assert np.array_equal(after.images[0][0], photo("new"))
    assert after.sha256 != before.sha256


def test_rotations_are_classes_only_for_characters_or_on_request(root, prepare):
    folder = ["data=folder", f"data.root={root}"]
    for settings, rotations in [
        (folder, 1),
        ([*folder, "data.rotations=true"], 4),
        (["data=glyphs"], 4),
        (["data=glyphs", "algorithm=supervised"], 1),
        (["data=glyphs", "data.characters=3", "data.rotations=false"], 1),
    ]:
        assert prepare(*settings)[2].rotations == rotations, settings


def test_a_class_too_small_for_the_shots_is_named(root, prepare, write_classes, caplog):
    settings = ["data=folder", f"data.root={write_classes(root, NAMES, 8)}", "task.shots=4"]
    split = prepare(*settings)[2]
    assert not caplog.text
    name = split.names[split.clients[0].labels[0]]
    for file in (root / name).glob("[3-7].png"):
        file.unlink()
    prepare(*settings, f"attack.target={name}")
    assert f"fewer than task.shots=4 to train on of: {name} (1)." in caplog.text


def test_a_test_folder_of_other_classes_is_the_meta_test(tmp_path, write_classes, prepare):
    write_classes(tmp_path / "set", [*(f"Train/{n}" for n in NAMES), "val/v", "test/x", "test/y"])
    _, images, split = prepare("data=folder", f"data.root={tmp_path / 'set'}")
    assert (images.characters, list(images.test)) == ([*NAMES, "x", "y"], ["x", "y"])
    assert (split.names, len(split.meta_test)) == (NAMES, 2)
    with pytest.raises(ConfigError, match="names its own meta-test"):
        prepare("data=folder", f"data.root={tmp_path / 'set'}", "data.test_classes=3")


def test_train_and_test_folders_of_the_same_classes_are_pooled(tmp_path, write_classes):
    images = load(write_classes(tmp_path, ["train/a", "train/b", "test/a", "val/b"], 2))
    assert (images.characters, images.counts, list(images.test)) == (["a", "b"], [4, 4], [])


def test_classes_are_read_at_any_shape(root, photo):
    classes = read_classes(root, (20, 20), Progress(), drawings=False)
    assert list(classes) == NAMES
    assert np.array_equal(classes["class01"][2], photo("class01/2").convert("L"))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("data=folder", r"needs data\.root"),
        ("data=mini_imagenet", r"Name a copy with data\.root"),
        ("data=cifar100 data.drawings=true", "is photographs"),
        ("data=glyphs data.channels=2", "Choose from: 1, 3"),
        ("data=glyphs data.channels=3 data.drawings=true", "Drawings are grey"),
        ("data=glyphs data.partition=folders", "needs data=folder"),
        ("data=glyphs data.partition=alphabet data.imbalance=0.5", r"Leave out data\.imbalance"),
        ("data=glyphs data.characters=5 data.partition=dirichlet", "even or unequal"),
        ("data=glyphs data.characters=5 data.image_size=32", "28 x 28"),
        ("data=glyphs data.rotations=false federation.clients=300", "leaves a client 4 classes"),
    ],
)
def test_impossible_settings_are_refused(config_of, settings, cause):
    with pytest.raises(FedmetaError, match=cause):
        new_data(config_of(*settings.split()), None, Progress())
