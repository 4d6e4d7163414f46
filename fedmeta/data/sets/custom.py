"""A user's own data set, written in Python."""

import os
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageFile

from fedmeta.core.arrays import Pixels
from fedmeta.core.errors import PluginError, printable
from fedmeta.core.files import user_path
from fedmeta.core.plugins import CUSTOM, Plugin
from fedmeta.core.progress import Progress
from fedmeta.data.arrays import label_text, pixels_of
from fedmeta.data.decoding import InMemory, Source
from fedmeta.data.deep import is_deep_colour
from fedmeta.data.folders import MOST_IMAGES, read_labelled
from fedmeta.data.forms import Form
from fedmeta.data.labelled import load_labelled
from fedmeta.data.sets.base import DataSource, Loaded
from fedmeta.data.settings import DataSettings


class DataSet(ABC):
    """Your own labelled images. Name a subclass as `data=FILE.py:Name`.

    `data.args.NAME=VALUE` reaches its constructor.
    """

    @abstractmethod
    def classes(self) -> Mapping[Any, Iterable[Any]]:
        """Return each class's images under its name, the same on every call.

        An image is a path, a PIL image, or an array or tensor. An array is (row, column), with
        1, 3 or 4 channels first or last, and holds integers from 0 to 255 or floats from 0 to 1.
        Sizes may differ. A name is read as a folder's path is: `test/owl` is a meta-test class
        beside `train/cat`, and `Greek/alpha` belongs to an alphabet.
        """


@dataclass(frozen=True)
class CustomData(DataSource):
    name = CUSTOM
    about = "takes the images that your `DataSet` returns"
    client_folders = True
    refuses_root = (
        "data.root does not reach your code. Give it the folder as data.args.NAME=FOLDER."
    )

    plugin: Plugin

    def load(self, data: DataSettings, progress: Progress) -> Loaded:
        sources = _sources(self.plugin)
        return load_labelled(self.name, sources, self.plugin.name, data, progress), None

    def classes(self, form: Form) -> dict[str, Pixels]:
        """Return each class's images in name order, with no split. A deployed client needs this."""
        sources = _sources(self.plugin)
        classes = read_labelled(list(sources.values()), form, Progress())
        return dict(zip(sources, classes, strict=True))


def _sources(plugin: Plugin) -> dict[str, list[Source]]:
    data_set = plugin.build(DataSet)
    with plugin.blamed():
        given = data_set.classes()
        if not isinstance(given, Mapping) or not given:
            raise PluginError(
                f"{plugin.name}.classes() must return a dict from each class's name to its images, "
                f"and returned {printable(repr(given), 60)}."
            )
        classes: dict[str, list[Source]] = {}
        room = MOST_IMAGES
        for key, images in given.items():
            is_tensor = hasattr(key, "numel") and key.numel() == 1
            name = unicodedata.normalize("NFC", label_text(key.item()) if is_tensor else str(key))
            where = f"{plugin.name}'s class {printable(name)}"
            if name in classes and not is_tensor:  # equal tensors are different keys of a dict
                raise PluginError(f"{where} is given twice. Join its images under one name.")
            if isinstance(images, str | os.PathLike | Image.Image):
                raise PluginError(f"{where} must be a list of images, and is a single item.")
            sources = classes.setdefault(name, [])
            some = enumerate(islice(images, room + 1), len(sources))
            sources += (new := [_source(image, f"image {n} of {where}") for n, image in some])
            if not new:
                raise PluginError(f"{where} has no images. Add some, or leave it out.")
            if (room := room - len(new)) < 0:
                raise PluginError(f"{plugin.name} has over {MOST_IMAGES:,} images. Give fewer.")
    return dict(sorted(classes.items()))


def _source(image: Any, name: str) -> Source:
    if isinstance(image, str | os.PathLike):
        return user_path(os.fspath(image)).absolute()
    is_unread = isinstance(image, ImageFile.ImageFile) and image.tile and image.filename
    if is_unread and is_deep_colour(image):
        return Path(image.filename).absolute()
    if isinstance(image, Image.Image):
        return InMemory(image, name)
    try:
        return InMemory(Image.fromarray(pixels_of(np.asarray(image))), name)
    except ValueError as error:
        raise PluginError(f"Cannot use {name}: {error}.") from error
