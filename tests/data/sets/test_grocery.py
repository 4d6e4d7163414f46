"""The published archive is too large to keep, so these tests write a small one in its layout."""

import shutil

import numpy as np
import pytest
from PIL import Image

from fedmeta.config.sections import DataConfig
from fedmeta.core.errors import DataError, DataUnavailableError
from fedmeta.core.progress import Progress
from fedmeta.data.sets import grocery
from fedmeta.data.sets.base import DATA_SETS
from fedmeta.evaluation.trials import Trials
from fedmeta.storage.splits import SplitRecord

SMALL = "data.image_size=16", "task.ways=2", "task.shots=2", "federation.clients=2"


@pytest.fixture
def root(tmp_path, monkeypatch):
    """Photographs of `train` are dark, and the others are light."""
    monkeypatch.setenv("FEDMETA_CACHE", str(tmp_path / "cache"))
    rng, dataset = np.random.default_rng(0), tmp_path / "copy" / "Grocery-abc" / "dataset"
    parts = {"train": (4, 0), "val": (1, 155), "test": (2, 155), "iconic-images": (1, 0)}
    for part, (count, darkest) in parts.items():
        for product in range(12):
            (folder := dataset / part / "Fruit" / f"Product-{product:02}").mkdir(parents=True)
            for number in range(count):
                pixels = darkest + rng.integers(100, size=(16, 20, 3), dtype=np.uint8)
                Image.fromarray(pixels).save(folder / f"{number}.jpg")
    return tmp_path / "copy"


def load(root):
    data = DataConfig(name="grocery", root=root and str(root), image_size=16)
    return DATA_SETS.build(data).load(data, Progress())[0]


def test_a_folder_an_archive_and_a_download_give_the_same_set(root, tmp_path, served, monkeypatch):
    archive = shutil.make_archive(tmp_path / "packed" / "grocery", "zip", root)
    monkeypatch.setattr(grocery, "URL", f"{served}/packed/grocery.zip")
    places = root, root / "Grocery-abc" / "dataset", archive, tmp_path / "packed", None
    sets = list(map(load, places))
    assert len({each.sha256 for each in sets}) == 1
    assert (sets[0].counts, len(sets[0].queries)) == ([7] * 12, 3 * 12)


def test_support_images_and_queries_come_from_different_parts(root, prepare):
    _, images, made = prepare("data=grocery", f"data.root={root}", *SMALL)
    stored = SplitRecord.of(images, {"b": made}).splits(images)["b"]
    for split in (made, stored):
        for seed in range(5):
            trial = Trials(split, None, 2, 2).meta_test(np.random.default_rng(seed))
            assert trial.support.images.mean((1, 2, 3)).max() < 0.5
            assert trial.queries["accuracy"].images.mean((1, 2, 3)).min() > 0.5
            assert np.bincount(trial.queries["accuracy"].labels).tolist() == [3, 3]


def test_a_missing_or_damaged_copy_is_named(root, tmp_path):
    with pytest.raises(DataUnavailableError, match=r"Could not download.*data\.root=FOLDER"):
        load(None)
    with pytest.raises(DataError, match="No Grocery Store set in"):
        load(root / "Grocery-abc" / "dataset" / "train")
    (tmp_path / "cut.zip").write_bytes(b"PK")
    with pytest.raises(DataError, match=r"cut\.zip is damaged"):
        load(tmp_path / "cut.zip")


@pytest.mark.slow
def test_the_real_set_has_its_published_counts(real_data):
    images = load(real_data / "grocery")
    assert (len(images.characters), sum(images.counts), len(images.queries)) == (81, 5421, 2781)
