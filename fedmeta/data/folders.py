"""Folders of images as people keep them."""

import os
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from fedmeta.arrays import Pixels
from fedmeta.data.pictures import read_drawing
from fedmeta.errors import DataError
from fedmeta.progress import Progress

_SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp"}
_SUFFIXES |= {".pbm", ".pgm", ".ppm"}
_LITTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir"}


def list_images(folder: Path, most: int, progress: Progress) -> list[Path]:
    """Return the images under `folder`, at any depth and in name order."""
    if not folder.is_dir():
        raise DataError(f"{folder} {'is not a folder' if folder.exists() else 'does not exist'}.")
    files = list(islice(_walk(folder, frozenset()), most + 1))
    if len(files) > most:
        raise DataError(f"{folder} holds more than {most:,} files. Use fewer at a time.")
    images = [path for path in files if path.suffix.lower() in _SUFFIXES]
    if others := sorted(set(files) - set(images)):
        more = f" and {len(others) - 1} more" if others[1:] else ""
        progress.warn(f"Skipped, as not named like an image that fedmeta reads: {others[0]}{more}.")
    if not images:
        raise DataError(f"{folder} holds no images.")
    return images


def list_classes(folder: Path, most: int, progress: Progress) -> dict[str, list[Path]]:
    """Group the images by the folder that holds them, which names their class."""
    classes: dict[str, list[Path]] = {}
    for path in list_images(folder, most, progress):
        if path.parent == folder:
            raise DataError(
                f"{path} has no label. Put each class's images in a folder of its own, such as "
                f"{folder / 'A'}."
            )
        classes.setdefault(name_in(folder, path.parent), []).append(path)
    for name in classes:
        if outer := [each for each in Path(name).parents if each.as_posix() in classes]:
            raise DataError(
                f"{folder / name} lies inside the class {outer[0]}. Move its images up to join "
                "that class, or move the folder out to be a class of its own."
            )
    for child in _entries(folder):
        name = name_in(folder, child)
        if child.is_dir() and not any(f"{each}/".startswith(f"{name}/") for each in classes):
            raise DataError(f"The class {child} has no images. Add some, or remove the folder.")
    return classes


def read_groups(groups: Sequence[Sequence[Path]], progress: Progress) -> list[Pixels]:
    read = []
    with progress.task("Read images", sum(map(len, groups))) as advance:
        for paths in groups:
            drawings = []
            for path in paths:
                drawings.append(read_drawing(path))
                advance(1)
            read.append(np.stack(drawings))
    return read


def blank_among(paths: Sequence[Path], drawings: Pixels) -> list[Path]:
    return [path for path, drawing in zip(paths, drawings, strict=True) if not drawing.any()]


def read_labelled(classes: Sequence[Sequence[Path]], progress: Progress) -> list[Pixels]:
    """Read images to learn from. A blank one would teach that its class looks like nothing."""
    characters = read_groups(classes, progress)
    for paths, drawings in zip(classes, characters, strict=True):
        if blank := blank_among(paths, drawings):
            raise DataError(
                f"{blank[0]} is blank at 28 x 28. Crop it to the character, or remove it."
            )
    return characters


def name_in(folder: Path, path: Path) -> str:
    # macOS stores accents apart from their letters.
    return unicodedata.normalize("NFC", path.relative_to(folder).as_posix())


def _entries(folder: Path) -> list[Path]:
    names = [n for n in os.listdir(folder) if not n.startswith(".") and n.lower() not in _LITTER]
    return [folder / name for name in sorted(names, key=lambda n: unicodedata.normalize("NFC", n))]


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    if (real := folder.resolve()) in above:  # a link back to a parent
        return
    for path in _entries(folder):
        if path.is_dir():
            yield from _walk(path, above | {real})
        else:
            yield path
