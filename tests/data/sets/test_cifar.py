"""These run torchvision on a small stand-in for CIFAR-100's files, where it is installed."""

import hashlib
import pickle
import shutil

import numpy as np
import pytest

from fedmeta.config.schema import DataConfig
from fedmeta.core import extras
from fedmeta.core.errors import ConfigError, DataError
from fedmeta.core.progress import Progress
from fedmeta.data.sets import cifar
from fedmeta.data.sets.base import DATA_SETS

NAMES = sorted([*cifar.TEST, *cifar.VALIDATION, *(f"kind{n:02}" for n in range(64))])
PLANES = np.random.default_rng(0).integers(256, size=(600, 3, 32, 32), dtype=np.uint8)


@pytest.fixture
def root(tmp_path, monkeypatch, served):
    known = pytest.importorskip("torchvision").datasets.CIFAR100
    monkeypatch.setenv("FEDMETA_CACHE", str(tmp_path / "cache"))
    (folder := tmp_path / "unpacked" / "cifar-100-python").mkdir(parents=True)

    def md5(path):
        return hashlib.md5(path.read_bytes()).hexdigest()

    for name, planes in (("train", PLANES[:500]), ("test", PLANES[500:])):
        labels = [n % 100 for n in range(len(planes))]
        content = {"data": planes.reshape(len(planes), -1), "fine_labels": labels}
        (folder / name).write_bytes(pickle.dumps(content))
        monkeypatch.setattr(known, f"{name}_list", [[name, md5(folder / name)]])
    (folder / "meta").write_bytes(pickle.dumps({"fine_label_names": NAMES}))
    monkeypatch.setitem(known.meta, "md5", md5(folder / "meta"))
    shutil.make_archive(tmp_path / "packed" / folder.name, "gztar", folder.parent)
    (archive,) = (tmp_path / "packed").iterdir()
    monkeypatch.setattr(known, "tgz_md5", md5(archive))
    monkeypatch.setattr(known, "url", f"{served}/packed/{archive.name}")
    return folder.parent


def load(root):
    data = DataConfig(name="cifar100", root=root and str(root))
    return DATA_SETS.build(data).load(data, Progress())[0]


def test_a_class_has_the_images_of_both_halves_and_the_split_is_cifar_fs(root, prepare):
    _, images, split = prepare("data=cifar100", f"data.root={root}", "task.ways=5")
    rose = images.images[images.characters.index("rose")]
    assert np.array_equal(rose, PLANES[NAMES.index("rose") :: 100].transpose(0, 2, 3, 1))
    assert (split.names, len(split.meta_test)) == ([f"kind{n:02}" for n in range(64)], 20)
    assert prepare("data=cifar100", f"data.root={root}", "data.channels=1")[1].shape == (32, 32)


def test_a_folder_an_archive_and_a_download_give_the_same_set(root, content_of):
    packed = root.with_name("packed")
    before = content_of(packed)
    assert len({load(each).sha256 for each in (root, root / "cifar-100-python", packed, None)}) == 1
    assert content_of(packed) == before


@pytest.mark.parametrize("file", ["unpacked/*/train", "unpacked/*/meta", "packed/*"])
def test_a_changed_file_is_refused(root, file):
    (path,) = root.parent.glob(file)
    load(copy := root.with_name(file.split("/")[0]))
    path.write_bytes(path.read_bytes() + b".")
    with pytest.raises(DataError, match="is damaged"):
        load(copy)


def test_without_torchvision_or_the_files_the_remedy_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDMETA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(extras, "find_spec", lambda _: None)
    with pytest.raises(ConfigError, match=r"needs torchvision.*\[vision\]"):
        load(None)
    with pytest.raises(DataError, match="No CIFAR-100 in"):
        load(tmp_path)
