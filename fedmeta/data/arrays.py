"""Images and their labels as NumPy arrays, in memory or in `.npz` and `.npy` files."""

import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedmeta.core.arrays import Pixels
from fedmeta.core.errors import DataError, first_line
from fedmeta.core.progress import Progress
from fedmeta.data.decoding import InMemory, black_and_white, in_bytes
from fedmeta.data.folders import MOST_IMAGES
from fedmeta.data.forms import MOST_BYTES
from fedmeta.data.layouts import grouped, role_of, some_of

ARRAY_SUFFIXES = (".npz", ".npy")

_IMAGES = {"x", "image", "images", "img", "imgs", "data"}
_LABELS = {"y", "label", "labels", "target", "targets"}
_UNNAMED = {"arr_0": "x", "arr_1": "y"}  # as `np.savez(file, images, labels)` calls them

Arrays = Mapping[str, NDArray[Any]]


def read_arrays(
    files: Sequence[Path], where: Path, progress: Progress
) -> dict[str, list[InMemory]]:
    """Return each class's images under its path, as folders would have them."""
    arrays = _load(files, where)
    pairs = _pairs(arrays, where)
    if unused := [name for name in arrays if name not in (*pairs, *pairs.values())]:
        progress.warn(f"Left out of {where}, as not images with labels: {some_of(unused)}.")
    try:
        labels = {name: _labels(arrays, name, key) for name, key in pairs.items()}
        stacks = _on_one_scale({name: arrays[name] for name in pairs}, progress)
        return grouped(
            (role_of(name), label, _picture(image, f"image {number} of {name} in {where}"))
            for name, stack in stacks.items()
            for number, (image, label) in enumerate(zip(stack, labels[name], strict=True))
        )
    except ValueError as error:
        raise DataError(f"Cannot use {where}: {error}.") from error


def label_text(label: Any) -> str:
    """Return the class that an element of an array names. 3.0 is the class 3."""
    if isinstance(label, bytes):
        return label.decode(errors="backslashreplace")
    return str(int(label) if isinstance(label, float) and label.is_integer() else label)


def pixels_of(array: NDArray[Any]) -> Pixels:
    """Return one image as bytes, with any channels last. Raises `ValueError` if it is none."""
    if array.dtype.kind not in "biuf":
        raise ValueError("it is not a path, a PIL image or an array of numbers")
    if array.ndim == 3 and array.shape[2] not in (1, 3, 4):
        array = np.moveaxis(array, 0, 2) if len(array) in (1, 3, 4) else array
    if array.ndim < 2 or array.shape[2:] not in [(), (1,), (3,), (4,)] or not array.size:
        raise ValueError(f"its shape is {array.shape}, not (row, column) with 1, 3 or 4 channels")
    if not np.isfinite(array).all():
        raise ValueError("some of its values are not finite (NaN or infinite)")
    top = 255 if array.dtype.kind in "iu" else 1
    if not 0 <= array.min() <= array.max() <= top:
        raise ValueError(
            f"its values run from {array.min():g} to {array.max():g}. Give integers from 0 to 255 "
            "or floats from 0 to 1, not normalised"
        )
    pixels: Pixels = np.rint(array * (255 / top)).astype(np.uint8)
    return pixels[..., 0] if pixels.shape[2:] == (1,) else pixels


def _load(files: Sequence[Path], where: Path) -> Arrays:
    """Several files' arrays are named after their files too, so `train.npz` may hold `x`."""
    arrays, room = {}, MOST_BYTES
    for file in files:
        prefix = file.relative_to(where).with_suffix("").as_posix() if file != where else file.stem
        try:
            if (room := room - _unpacked_size(file)) < 0:
                raise OSError(f"the arrays take over {MOST_BYTES // 2**30} GiB. Use fewer images")
            with file.open("rb") as opened:
                content = np.load(opened, allow_pickle=False)
                if isinstance(content, np.ndarray):
                    arrays[prefix] = content
                    continue
                for name in content.files:
                    arrays[f"{prefix}/{name}" if files[1:] else name] = np.asarray(content[name])
        except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            reason = getattr(error, "strerror", None) or first_line(error)
            if "pickle" in reason:
                reason = (
                    "it holds Python objects or is not NumPy's, and fedmeta unpickles nothing. "
                    "Save images of one size with np.savez, and names as labels.astype(str)"
                )
            raise DataError(f"Cannot read {file}: {reason}.") from error
    return arrays


def _unpacked_size(file: Path) -> int:
    if not zipfile.is_zipfile(file):
        return file.stat().st_size
    with zipfile.ZipFile(file) as archive:
        return sum(each.file_size for each in archive.infolist())


def _pairs(arrays: Arrays, where: Path) -> dict[str, str]:
    """Return the name of each array of images, with that of its labels."""

    def by_other_words(usual: set[str]) -> dict[frozenset[str], list[str]]:
        found: dict[frozenset[str], list[str]] = {}
        for name in arrays:
            if (words := _words(name)) & usual and (usual is _LABELS or not words & _LABELS):
                found.setdefault(words - _IMAGES - _LABELS, []).append(name)
        return found

    images, labels = by_other_words(_IMAGES), by_other_words(_LABELS)
    pairs = [(images[words], labels[words]) for words in images if words in labels]
    if not pairs or any(len(each) > 1 for pair in pairs for each in pair):
        held = some_of([f"{name} {each.shape}" for name, each in arrays.items()]) or "no arrays"
        raise DataError(
            f"Cannot tell the images and their labels in {where}, which has {held}. Save them "
            "with np.savez(FILE, images=..., labels=...), or as train_images, train_labels, "
            "test_images and test_labels."
        )
    return {images[0]: labels[0] for images, labels in pairs}


def _words(name: str) -> frozenset[str]:
    for unnamed, meant in _UNNAMED.items():
        name = name.replace(unnamed, meant)
    return frozenset(map(str.lower, re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)))


def _labels(arrays: Arrays, images: str, name: str) -> list[str]:
    labels, shape = arrays[name], arrays[images].shape
    if len(shape) < 3 or arrays[images].dtype.kind not in "biuf" or not arrays[images].size:
        raise ValueError(
            f"{images} is {arrays[images].dtype}{shape}. Give numbers of shape (count, row, "
            "column), with any channels before the row or after the column"
        )
    if labels.shape[:1] != shape[:1] or labels.ndim > 2:
        raise ValueError(f"{images} has {shape[0]:,} images, and {name} the shape {labels.shape}")
    if labels.size != len(labels):
        if not (np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all()):
            raise ValueError(
                f"{name} has {labels.shape[1]} values for each image, and they are not one-hot. "
                "Give each image one label"
            )
        labels = labels.argmax(axis=1)
    texts = [label_text(each) for each in labels.ravel().tolist()]
    if "" in texts or (labels.dtype.kind == "f" and not np.isfinite(labels).all()):
        raise ValueError(f"{name} has an empty or NaN label. Label those images, or leave them out")
    return texts


def _on_one_scale(stacks: Arrays, progress: Progress) -> Arrays:
    """Read values that are not bytes as a folder's deep images are."""
    if sum(map(len, stacks.values())) > MOST_IMAGES:
        raise ValueError(f"it has over {MOST_IMAGES:,} images. Use fewer")
    if broken := [name for name, each in stacks.items() if not np.isfinite(each).all()]:
        raise ValueError(f"some values of {broken[0]} are not finite (NaN or infinite)")
    scaled = dict(stacks)
    if deep := {name: each for name, each in stacks.items() if each.dtype != np.uint8}:
        least = min(float(each.min()) for each in deep.values())
        most = max(float(each.max()) for each in deep.values())
        black, white = black_and_white(least, most)
        progress.note(
            f"The values of {some_of(list(deep))} run from {least:g} to {most:g}. {black:g} is "
            f"read as black and {white:g} as white."
        )
        for name, stack in deep.items():
            scaled[name] = np.stack([in_bytes(image, black, white) for image in stack])
    return scaled


def _picture(image: Pixels, name: str) -> InMemory:
    try:
        return InMemory(Image.fromarray(pixels_of(image)), name)
    except ValueError as error:
        raise ValueError(f"an image cannot be read, since {error}") from error
