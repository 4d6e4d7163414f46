"""The Grocery Store data set (Klasson, Zhang and Kjellström, 2019): photographs of 81 products.

Photographs within one of its parts are often of the same shelf, moments apart. So a meta-test class
shows images of `train`, and is asked about those of `val` and `test`.
"""

import io
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image, UnidentifiedImageError

from fedmeta.core.arrays import Pixels
from fedmeta.core.errors import DataError, DataUnavailableError
from fedmeta.core.progress import Progress
from fedmeta.data.decoding import InMemory
from fedmeta.data.download import download
from fedmeta.data.folders import checksum_of
from fedmeta.data.forms import Form
from fedmeta.data.imageset import ImageSet, cached, digest_of
from fedmeta.data.sets.base import DataSource, Loaded, local_copy
from fedmeta.data.settings import DataSettings

# GitHub may pack a commit anew, so the archive has no lasting checksum. Its files have their own.
_COMMIT = "fc80ba90f803d79d0383df52c5a4ac5de99ff6fc"
URL = f"https://github.com/marcusklasson/GroceryStoreDataset/archive/{_COMMIT}.zip"
PRODUCTS, IMAGES = 81, 5421

_PARTS = ("train", "val", "test")


class Grocery(DataSource):
    name = "grocery"
    about = "is the Grocery Store set of phone photographs of 81 products"
    title = "Grocery Store"
    photographs = True

    def load(self, data: DataSettings, progress: Progress) -> Loaded:
        root = local_copy(data, ["grocery"], Path.exists)
        form = Form.for_photographs(data)
        form.require_room(IMAGES)
        key = f"{self.name}-{form.side}-{form.channels}-0"
        if root is None:
            images = cached(key, lambda: _decoded(_downloaded(progress), form, progress), _COMMIT)
        else:
            copy = _located(root)
            stamp = checksum_of([copy] if copy.is_file() else sorted(copy.rglob("*.jpg")))
            images = cached(key, partial(_decoded, copy, form, progress), stamp)
        if (len(images.characters), sum(images.counts)) != (PRODUCTS, IMAGES):
            progress.warn(
                f"This copy does not have the Grocery Store set's {IMAGES:,} images of {PRODUCTS} "
                "products, so its figures cannot be compared with others'."
            )
        return images, root


def _downloaded(progress: Progress) -> Path:
    try:
        return download(URL, None, progress)
    except DataUnavailableError as error:
        remedy = "Put that archive in a folder, and name it with data.root=FOLDER."
        raise DataUnavailableError(f"{error} {remedy}") from error


def _located(root: Path) -> Path:
    """Return the folder that has the three parts, or else the one archive."""
    if root.is_file():
        return root
    for folder in (root, root / "dataset", *sorted(root.glob("*/dataset"))):
        if all((folder / part).is_dir() for part in _PARTS):
            return folder
    if len(archives := list(root.glob("*.zip"))) == 1:
        return archives[0]
    raise DataError(
        f"No Grocery Store set in {root}. The folder must hold dataset/train, dataset/val and "
        f"dataset/test, or one zip archive of them, as from {URL}."
    )


def _decoded(copy: Path, form: Form, progress: Progress) -> ImageSet:
    classes: dict[str, list[Pixels]] = {}
    queries = []
    try:
        files = _photographs(copy)
        with progress.task("Read images", len(files)) as advance:
            for path, content in sorted(files.items()):
                picture = Image.open(io.BytesIO(content), formats=["JPEG"])
                image = form.read(InMemory(picture, f"{copy}: {path}"))
                classes.setdefault(path.parent.name, []).append(image)
                if path.parts[0] != "train":
                    queries.append(digest_of(image))
                advance(1)
    except (zipfile.BadZipFile, zlib.error, UnidentifiedImageError) as error:
        raise DataError(f"{copy} is damaged. Replace it.") from error
    if not classes:
        raise DataError(f"{copy} is not the Grocery Store set, which is at {URL}.")
    names = sorted(classes)
    images = [np.stack(classes[name]) for name in names]
    return ImageSet(Grocery.name, names, images, drawings=False, queries=queries)


def _photographs(copy: Path) -> Mapping[PurePosixPath, bytes]:
    """Return each file's content, under a path that starts with its part."""
    if copy.is_dir():
        names = [file.relative_to(copy).as_posix() for file in copy.rglob("*.jpg")]
        return {path: (copy / name).read_bytes() for name, path in _within_parts(names)}
    with zipfile.ZipFile(copy) as archive:
        return {path: archive.read(name) for name, path in _within_parts(archive.namelist())}


def _within_parts(names: list[str]) -> Iterator[tuple[str, PurePosixPath]]:
    for name in names:
        path = PurePosixPath(name.rpartition("dataset/")[2])
        if path.suffix == ".jpg" and path.parts[0] in _PARTS and not path.name.startswith("."):
            yield name, path
