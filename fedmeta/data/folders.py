"""Folders of images as people keep them."""

import hashlib
import os
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from fedmeta.core.arrays import Pixels
from fedmeta.core.errors import DataError
from fedmeta.core.files import IMAGE_SUFFIXES
from fedmeta.core.progress import Progress
from fedmeta.data.copies import Seen
from fedmeta.data.decoding import Source, on_one_scale
from fedmeta.data.forms import Form
from fedmeta.version import __version__

MOST_IMAGES = 500_000

_LITTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "icon\r"}


def list_files(folder: Path, most: int) -> list[Path]:
    """Return the files under `folder`, at any depth and in name order."""
    if not folder.is_dir():
        raise DataError(f"{folder} {'is not a folder' if folder.exists() else 'does not exist'}.")
    files = list(islice(_walk(folder, frozenset()), most + 1))
    if len(files) > most:
        raise DataError(f"{folder} holds more than {most:,} files. Use fewer at a time.")
    return files


def list_images(folder: Path, most: int, progress: Progress) -> list[Path]:
    return images_among(list_files(folder, most), folder, progress)


def images_among(files: Sequence[Path], folder: Path, progress: Progress) -> list[Path]:
    images = with_suffix(files, IMAGE_SUFFIXES)
    if others := sorted(set(files) - set(images)):
        progress.warn(
            f"Skipped, as not named like an image that fedmeta reads: {first_of(others)}."
        )
    if not images:
        raise DataError(f"{folder} holds no images.")
    return images


def with_suffix(files: Iterable[Path], suffixes: Collection[str]) -> list[Path]:
    return [path for path in files if path.suffix.lower() in suffixes]


def list_classes(folder: Path, most: int, progress: Progress) -> dict[str, list[Path]]:
    return by_folder(list_images(folder, most, progress), folder, progress)


def by_folder(
    paths: Sequence[Path], folder: Path, progress: Progress, *, skip_loose: bool = False
) -> dict[str, list[Path]]:
    """Group the images by the folder that holds them, which names their class."""
    classes: dict[str, list[Path]] = {}
    if skip_loose and 0 < len(loose := [p for p in paths if p.parent == folder]) < len(paths):
        progress.warn(f"Skipped, as in no class's folder: {first_of(loose)}.")
        paths = [path for path in paths if path.parent != folder]
    for path in paths:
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


def read_classes(
    folder: Path, shape: tuple[int, ...], progress: Progress, *, drawings: bool = True
) -> dict[str, Pixels]:
    """Read a folder with a folder of images for each class, and leave out copies."""
    files = list_classes(folder, MOST_IMAGES, progress)
    form = Form.of(shape, drawings)
    classes = read_labelled(list(files.values()), form, progress)
    return Seen(form.drawings).new_in(dict(zip(files, classes, strict=True)))


def read_groups(groups: Sequence[Sequence[Source]], form: Form, progress: Progress) -> list[Pixels]:
    count = sum(map(len, groups))
    form.require_room(count)
    groups = on_one_scale(groups, progress)
    read = [np.empty((len(sources), *form.shape), np.uint8) for sources in groups]
    with progress.task("Read images", count) as advance:
        for sources, images in zip(groups, read, strict=True):
            for source, image in zip(sources, images, strict=True):
                image[...] = form.read(source)
                advance(1)
    return read


def blank_among(sources: Sequence[Source], images: Pixels, form: Form) -> list[Source]:
    """A photograph is never blank: it may be dark."""
    pairs = zip(sources, images, strict=True)
    return [source for source, image in pairs if form.drawings and not image.any()]


def read_labelled(
    classes: Sequence[Sequence[Source]], form: Form, progress: Progress
) -> list[Pixels]:
    """Read images to learn from. A blank one would teach that its class looks like nothing."""
    characters = read_groups(classes, form, progress)
    for sources, images in zip(classes, characters, strict=True):
        if blank := blank_among(sources, images, form):
            raise DataError(
                f"{blank[0]} is blank at {form.side} x {form.side}. Crop it to the character, or "
                "remove it."
            )
    return characters


def stamp_of(paths: Iterable[Path], *more: object) -> str:
    """Identify files without reading them, for a deployed client, which asks in every round."""
    digest = hashlib.sha256(repr((__version__, more)).encode())
    for path in paths:
        status = path.stat()
        seen = (str(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        digest.update(repr(seen).encode())
    return digest.hexdigest()


def checksum_of(paths: Iterable[Path], *more: object) -> str:
    """Identify files by their content, since an edit need not change a file's size or times."""
    digest = hashlib.sha256(repr((__version__, more)).encode())
    for path in paths:
        with path.open("rb") as file:
            digest.update(os.fsencode(path) + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def name_in(folder: Path, path: Path) -> str:
    # macOS stores accents apart from their letters.
    return unicodedata.normalize("NFC", path.relative_to(folder).as_posix())


def first_of(paths: Sequence[Path]) -> str:
    return f"{paths[0]} and {len(paths) - 1:,} more" if paths[1:] else str(paths[0])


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
