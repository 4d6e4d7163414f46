"""`data=folder` with NumPy's files."""

import numpy as np
import pytest

from fedmeta.config.sections import DataConfig
from fedmeta.core.errors import DataError
from fedmeta.core.progress import Progress
from fedmeta.data import arrays
from fedmeta.data.sets.base import DATA_SETS

X = np.random.default_rng(0).integers(256, size=(12, 16, 16, 3), dtype=np.uint8)
Y = np.arange(12) % 3
HALVES = {"train": slice(6), "test": slice(6, 12)}


def load(root, **settings):
    data = DataConfig(name="folder", root=str(root), **settings)
    return DATA_SETS.build(data).load(data, Progress())[0]


def in_halves(images, labels, ys=Y):
    pairs = ((images, X), (labels, ys))
    return {name.format(part): all[rows] for name, all in pairs for part, rows in HALVES.items()}


LAYOUTS = {
    "MedMNIST": in_halves("{}_images", "{}_labels", Y[:, None]),
    "Keras": in_halves("x_{}", "y_{}"),
    "camel case": in_halves("{}X", "{}Y"),
    "unnamed": {"arr_0": X, "arr_1": Y.astype(float)},
    "channels first, one-hot": {"X": X.transpose(0, 3, 1, 2) / 255, "y": np.eye(3)[Y]},
    "floats to 255, bytes": {"data": X.astype(np.float32), "target": Y.astype("S1")},
    "16 bits, text": {"images": X * np.uint16(257), "image_labels": Y.astype(str), "ids": Y},
    "normalised": {"imgs": X / 127.5 - 1, "labels": Y},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_usual_layouts_give_the_same_classes(tmp_path, layout):
    np.savez_compressed(tmp_path / "set.npz", **LAYOUTS[layout])
    (tmp_path / "apart").mkdir()
    for name, array in LAYOUTS[layout].items():
        np.save(tmp_path / "apart" / name, array)
    for found in map(load, [tmp_path / "set.npz", tmp_path / "apart"]):
        assert (found.characters, list(found.test)) == (["0", "1", "2"], [])
        assert np.array_equal(found.images, [X[label::3] for label in range(3)])


def test_a_test_file_of_other_classes_is_the_meta_test_on_the_same_scale(tmp_path):
    np.savez(tmp_path / "train.npz", x=X[..., 0] * np.uint16(257), y=Y)
    np.savez(tmp_path / "test.npz", x=np.full((4, 16, 16), 257, np.uint16), y=[5, 5, 6, 6])
    found = load(tmp_path)
    assert (list(found.test), found.shape) == (["5", "6"], (16, 16))
    assert (found.images[3] == 1).all()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"x": X, "y": Y.astype(object)}, "unpickles nothing"),
        ({"first": X, "second": Y}, r"has first \(12, 16, 16, 3\), second \(12,\)"),
        ({"x": X, "images": X, "y": Y}, "Cannot tell the images"),
        ({"x": X, "y": Y[:5]}, r"12 images, and y the shape \(5,\)"),
        ({"x": X, "y": np.ones((12, 14))}, "14 values for each image"),
        ({"x": X, "y": Y * np.nan}, "NaN label"),
        ({"x": X * np.nan, "y": Y}, "not finite"),
        ({"x": X.reshape(12, -1), "y": Y}, r"x is uint8\(12, 768\)"),
        ({"x": np.zeros((12, 8, 8, 8), np.uint8), "y": Y}, r"shape is \(8, 8, 8\)"),
    ],
)
def test_arrays_that_cannot_be_used_are_described(tmp_path, content, cause):
    np.savez(tmp_path / "set.npz", **content)
    with pytest.raises(DataError, match=cause):
        load(tmp_path / "set.npz")


def test_a_file_that_is_cut_or_too_large_is_refused(tmp_path, monkeypatch):
    np.savez_compressed(file := tmp_path / "set.npz", x=np.zeros_like(X), y=Y)
    with pytest.raises(DataError, match="name no clients"):
        load(file, partition="folders")
    monkeypatch.setattr(arrays, "MOST_BYTES", X.size)
    with pytest.raises(DataError, match="Use fewer images"):
        load(file)
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(DataError, match=r"Cannot read .*set\.npz"):
        load(file)
