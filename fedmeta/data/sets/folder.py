"""A folder of the user's images."""

from collections.abc import Iterator
from pathlib import Path

from fedmeta.core.errors import printable
from fedmeta.core.files import user_path
from fedmeta.core.progress import Progress
from fedmeta.data.folders import MOST_IMAGES, list_classes
from fedmeta.data.labelled import load_labelled
from fedmeta.data.sets.base import DataSource, Loaded
from fedmeta.data.settings import DataSettings


class Folder(DataSource):
    name = "folder"
    about = "reads `data.root`, which has a folder of images for each class"
    client_folders = True

    def load(self, data: DataSettings, progress: Progress) -> Loaded:
        root = user_path(data.root or "").resolve()
        found = list_classes(root, MOST_IMAGES, progress, skip_loose=True)
        return load_labelled(self.name, found, root, data, progress), root

    @classmethod
    def label(cls, data: DataSettings) -> str:
        return printable(Path(data.root or cls.name).name)

    @classmethod
    def problems(cls, data: DataSettings) -> Iterator[str]:
        yield from super().problems(data)
        if data.root is None:
            yield "data=folder needs data.root=FOLDER, with a folder of images for each class."
