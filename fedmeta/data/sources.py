"""Choosing a data set by name."""

import os
from pathlib import Path

from fedmeta.config.schema import DataConfig
from fedmeta.data import glyphs, omniglot
from fedmeta.data.imageset import ImageSet
from fedmeta.errors import DataUnavailableError
from fedmeta.files import user_path
from fedmeta.progress import Progress

DATA_SETS = ("auto", "omniglot", "glyphs")

# Each set's default target and backdoor characters.
RESERVED = {
    "omniglot": (omniglot.TARGET, omniglot.BACKDOOR),
    "glyphs": (glyphs.TARGET, glyphs.BACKDOOR),
}

_REMEDY = (
    "Put images_background.zip and images_evaluation.zip in a folder and name it with "
    "data.root=FOLDER."
)


def load_images(data: DataConfig, progress: Progress) -> tuple[ImageSet, Path | None]:
    """Return the configured set, and the local folder that it was read from.

    `auto` falls back to glyphs when Omniglot is absent, never when a copy is broken.
    """
    if data.name == "glyphs":
        return glyphs.load_glyphs(), None
    try:
        root = _local_copy(data, progress)
        return omniglot.load_omniglot(root, progress), root
    except DataUnavailableError as error:
        if data.name != "auto":
            raise DataUnavailableError(f"{error} {_REMEDY} Or use data=glyphs.") from error
        progress.warn(f"Falling back to generated glyphs, not Omniglot. {error} {_REMEDY}")
        return glyphs.load_glyphs(), None


def _local_copy(data: DataConfig, progress: Progress) -> Path | None:
    if data.root is not None:
        return user_path(data.root)
    if shared := os.environ.get("FEDMETA_DATA"):
        folder = user_path(shared)
        for candidate in (folder / "omniglot", folder):
            if omniglot.locate(candidate):
                return candidate
        progress.warn(f"FEDMETA_DATA names {folder}, which holds no Omniglot.")
    return None
