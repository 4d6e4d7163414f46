"""Choosing a data set by name."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from fedmeta.config.data import DataConfig
from fedmeta.config.plugin import CUSTOM
from fedmeta.data.forms import reformed
from fedmeta.data.imageset import IMAGE_SIZE, ImageSet
from fedmeta.data.labelled import load_folder, load_labelled
from fedmeta.data.sets import cifar, glyphs, mini_imagenet, omniglot
from fedmeta.data.sets.custom import own_sources
from fedmeta.errors import DataError, DataUnavailableError
from fedmeta.files import user_path
from fedmeta.plugins import Plugin
from fedmeta.progress import Progress

CHARACTER_SETS = ("auto", "omniglot", "glyphs")
PHOTO_SETS = ("mini_imagenet", "cifar100")
DATA_SETS = (*CHARACTER_SETS, *PHOTO_SETS, "folder")

_REMEDY = (
    "Put images_background.zip and images_evaluation.zip in a folder and name it with "
    "data.root=FOLDER."
)


def load_images(
    data: DataConfig, progress: Progress, own: Plugin | None = None
) -> tuple[ImageSet, Path | None]:
    """Return the configured set, and the local folder that it was read from."""
    if own is not None:
        return load_labelled(CUSTOM, own_sources(own), own.name, data, progress), None
    if data.name == "folder":
        folder = user_path(data.root or "").resolve()
        return load_folder(folder, data, progress), folder
    if data.name == "mini_imagenet":
        copy = _local_copy(data, mini_imagenet.FOLDER_NAMES, Path.is_dir)
        if copy is None:
            raise DataError("mini-ImageNet is not downloaded. Name a copy with data.root=FOLDER.")
        return mini_imagenet.load_mini_imagenet(copy.resolve(), data, progress), copy
    if data.name == "cifar100":
        root = _local_copy(data, ["cifar100", "."], cifar.locate)
        return reformed(cifar.load_cifar(root, progress), data), root
    images, root = _characters(data, progress)
    return reformed(images, data), root


def _characters(data: DataConfig, progress: Progress) -> tuple[ImageSet, Path | None]:
    """`auto` falls back to glyphs when Omniglot is absent, never when a copy is broken."""
    if data.name == "glyphs":
        return glyphs.load_glyphs(), None
    root = _local_copy(data, ["omniglot", "."], omniglot.locate)
    if root is None and (shared := os.environ.get("FEDMETA_DATA")):
        progress.warn(f"FEDMETA_DATA names {user_path(shared)}, which holds no Omniglot.")
    try:
        return omniglot.load_omniglot(root, progress, data.image_size or IMAGE_SIZE), root
    except DataUnavailableError as error:
        if data.name != "auto":
            raise DataUnavailableError(f"{error} {_REMEDY} Or use data=glyphs.") from error
        progress.warn(f"Falling back to generated glyphs, not Omniglot. {error} {_REMEDY}")
        return glyphs.load_glyphs(), None


def _local_copy(
    data: DataConfig, names: Sequence[str], holds: Callable[[Path], object]
) -> Path | None:
    """Return `data.root`, or else the first of `names` in FEDMETA_DATA that holds the set."""
    if data.root is not None:
        return user_path(data.root)
    shared = os.environ.get("FEDMETA_DATA")
    candidates = [user_path(shared) / name for name in names] if shared else []
    return next(filter(holds, candidates), None)
