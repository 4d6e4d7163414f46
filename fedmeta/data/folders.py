"""Folders of images as people keep them."""

import os
import unicodedata
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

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
