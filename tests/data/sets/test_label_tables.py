"""`data=folder` with a table of labels gives what a folder for each class gives."""

import numpy as np
import openpyxl
import pytest

from fedmeta.config.sections import DataConfig
from fedmeta.core.errors import DataError
from fedmeta.core.progress import Progress
from fedmeta.data.sets.base import DATA_SETS

LABELS = ["owl", "NA", "caf\xe9"] * 2


def load(root, **settings):
    data = DataConfig(name="folder", root=str(root), **settings)
    return DATA_SETS.build(data).load(data, Progress())[0]


def rows(header, form, labels=LABELS):
    return "\n".join([header, *(form.format(n=n, label=each) for n, each in enumerate(labels))])


@pytest.fixture
def root(tmp_path, photo):
    (tmp_path / "images").mkdir()
    for number in range(6):
        photo(str(number)).save(tmp_path / "images" / f"{number:03}.png")
    return tmp_path


@pytest.fixture
def require_right(photo):
    def require_right(found, labels=LABELS):
        assert found.characters == sorted(set(labels))
        for name, images in zip(found.characters, found.images, strict=True):
            wanted = [photo(str(n)) for n, label in enumerate(labels) if label == name]
            assert np.array_equal(images, wanted)

    return require_right


@pytest.mark.parametrize(
    ("header", "form"),
    [
        ("id,breed", "{n:03},{label}"),
        ("id,breed", "{n}.0,{label}"),
        ("Label;Width;File Name", "{label};20;{n:03}.PNG"),
        (",photo,kind", "{n},./images/{n:03}.png,{label}"),
        ("id\tpath\tclass", "1{n}\tC:\\old\\pictures\\{n:03}.png\t{label}"),
    ],
)
def test_columns_and_files_are_found_as_people_write_them(root, require_right, header, form):
    (root / "labels.csv").write_text(rows(header, form), "utf-8-sig", newline="\r\n")
    require_right(load(root))


def test_a_workbook_and_labels_that_look_like_numbers(root, require_right):
    book = openpyxl.Workbook()
    for row in [("id", "label"), *enumerate([7, 8] * 3)]:
        book.active.append(row)
    book.save(root / "Labels.XLSX")
    require_right(load(root), ["7", "8"] * 3)
    for written, read in [(["1.1", "1.10"],) * 2, (["7.0", "8.0"], ["7", "8"])]:
        (root / "more.csv").write_text(rows("id,label", "{n},{label}", written * 3))
        require_right(load(root / "more.csv"), read * 3)
    with pytest.raises(DataError, match=r"several tables: Labels\.XLSX, more\.csv"):
        load(root)


def test_doubtful_columns_are_asked_for(root, require_right):
    lines = [f"{5 - n},{n:03}.png,{label},{n + 40}" for n, label in enumerate(LABELS)]
    (root / "all.csv").write_text("\n".join(["id,scan,dx,age", *lines]), "utf-8")
    with pytest.raises(DataError, match=r"data\.image_column=NAME"):
        load(root)
    with pytest.raises(DataError, match=r"data\.label_column=NAME"):
        load(root, image_column="scan")
    require_right(load(root, image_column="scan", label_column="dx"))


@pytest.mark.parametrize("layout", ["beside", "inside", "column"])
def test_a_split_is_kept_and_its_parts_may_use_the_same_names(tmp_path, photo, layout):
    whole = ["file,label,split"]
    for part, labels in {"train": "aabb", "test": "ccdd"}.items():
        (tmp_path / part).mkdir()
        for number in range(4):
            photo(f"{part}{number}").save(tmp_path / part / f"{number}.png")
        table = {"beside": f"{part}.csv", "inside": f"{part}/metadata.csv"}.get(layout)
        if table:
            (tmp_path / table).write_text(rows("file_name,label", "{n}.png,{label}", labels))
        whole += [f"{n}.png,{label},{part}" for n, label in enumerate(labels)]
    if layout == "column":
        (tmp_path / "all.csv").write_text("\n".join(whole))
    found = load(tmp_path)
    assert (found.characters, list(found.test)) == (list("abcd"), ["c", "d"])
    assert np.array_equal(found.images[3], [photo("test2"), photo("test3")])


def test_a_competitions_unlabelled_images_are_left_out(root, photo, require_right, caplog):
    photo("new").save(root / "images" / "new.png")
    (root / "train.csv").write_text(rows("id,species", "{n},{label}"), "utf-8")
    (root / "test.csv").write_text("id\nnew\n")
    (root / "sample_submission.csv").write_text("id,species\nnew,owl\n")
    require_right(load(root))
    assert "has no labels" in caplog.text
    assert "no table gives a label" in caplog.text


def test_folders_of_classes_outrank_a_table_among_them(tmp_path, write_classes, caplog):
    (write_classes(tmp_path, "abcd") / "notes.csv").write_text("file,label\na/0.png,x\na/1.png,x")
    assert load(tmp_path).characters == list("abcd")
    assert f"data.root={tmp_path / 'notes.csv'}" in caplog.text
    assert load(tmp_path / "notes.csv").characters == ["x"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"id,label\n0,a\n1,a\n9,b", "row 4, column 'id', 9 is not in"),
        (b"id,label\n0,a\n1,a\n0,b", r"row 4.*000\.png is listed twice"),
        (b"id,label\n0,a\n1,\n2,a", "row 3, column 'label' is empty"),
        (b"0,a\n1,a\n2,b\n3,b", r"not a header: '0', 'a'\. To be read"),
    ],
)
def test_a_fault_in_a_table_is_named(root, content, cause):
    (root / "labels.csv").write_bytes(content)
    with pytest.raises(DataError, match=cause):
        load(root)


def test_a_cell_never_gets_another_folders_image(root, photo):
    (root / "more").mkdir()
    photo("other").save(root / "more" / "000.png")
    for cell, cause in {"000.png": "could be", "more/001.png": "is not in"}.items():
        (root / "labels.csv").write_text(f"file,label\n002.png,a\n{cell},a")
        with pytest.raises(DataError, match=cause):
            load(root)
