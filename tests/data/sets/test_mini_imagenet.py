import shutil

import pytest

from fedmeta.config.sections import DataConfig
from fedmeta.core.errors import DataError
from fedmeta.core.progress import Progress
from fedmeta.data.sets.base import DATA_SETS


def load(root):
    data = DataConfig(name="mini_imagenet", root=root and str(root))
    return DATA_SETS.build(data).load(data, Progress())[0]


@pytest.fixture
def listed(tmp_path, write_classes):
    """A small mini-ImageNet in folders, and the same as images/ with lists."""
    parts = {"train": ["n01", "n02", "n03"], "val": ["n04"], "test": ["n05", "n06"]}
    write_classes(tmp_path / "folders", [f"{p}/{n}" for p, names in parts.items() for n in names])
    (tmp_path / "lists" / "images").mkdir(parents=True)
    for part in parts:
        rows = ["filename,label"]
        for file in sorted((tmp_path / "folders" / part).glob("*/*"), reverse=True):
            name = file.parent.name + file.name
            shutil.copy(file, tmp_path / "lists" / "images" / name)
            rows.append(f"{name},{file.parent.name}")
        (tmp_path / "lists" / f"{part}.csv").write_text("\n".join(rows))
    return tmp_path / "lists"


def test_both_layouts_of_mini_imagenet_give_the_same_set(listed, monkeypatch, caplog):
    images = load(listed.with_name("folders"))
    assert (images.characters, images.shape) == (["n01", "n02", "n03", "n05", "n06"], (84, 84, 3))
    assert list(images.test) == ["n05", "n06"]
    assert "cannot be compared with published" in caplog.text
    assert load(listed).sha256 == images.sha256
    (listed / "test.csv").write_text((listed / "test.csv").read_text().replace("label", "class"))
    saved = (listed / "train.csv").read_text().replace(",", ";").replace("\n", "\r\n")
    (listed / "train.csv").write_bytes(saved.replace("label", "Label").encode("utf-8-sig"))
    listed.rename(listed.with_name("mini-imagenet"))
    monkeypatch.setenv("FEDMETA_DATA", str(listed.parent))
    assert load(None).sha256 == images.sha256


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("filename,label\nn050.png,n05\ngone.png,n05", r"test\.csv.* row 3.* gone\.png is not in"),
        ("filename,label\nn050.png,n05\nn010.png,n05", r"n010\.png is listed twice"),
        ("filename,label\nn050.png,n05\nn051.png,\nn052.png,n05", "row 3"),
        ("filename,kind,site\nn050.png,n05,a", r"test\.csv.*has the labels"),
        (None, "No mini-ImageNet in"),
    ],
)
def test_a_broken_list_is_explained(listed, content, cause):
    (listed / "test.csv").write_text(content) if content else (listed / "test.csv").unlink()
    with pytest.raises(DataError, match=cause):
        load(listed)
