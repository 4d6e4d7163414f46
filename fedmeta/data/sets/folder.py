"""The user's own images: in a folder for each class, with a table of labels, or as arrays."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fedmeta.core.errors import DataError, printable
from fedmeta.core.files import IMAGE_SUFFIXES, user_path
from fedmeta.core.progress import Progress
from fedmeta.core.settings import setting
from fedmeta.data.arrays import ARRAY_SUFFIXES, read_arrays
from fedmeta.data.decoding import Source
from fedmeta.data.folders import (
    MOST_IMAGES,
    by_folder,
    first_of,
    images_among,
    list_files,
    name_in,
    with_suffix,
)
from fedmeta.data.label_tables import TABLE_SUFFIXES, Columns, read_label_tables
from fedmeta.data.labelled import load_labelled
from fedmeta.data.layouts import Classes, role_of, some_of
from fedmeta.data.sets.base import DataSource, Loaded
from fedmeta.data.settings import DataSettings

_MOST_HEAPS = 3  # so few folders are not the classes of a run, and may be train, val and test


@dataclass
class Folder(DataSource):
    name = "folder"
    about = "reads `data.root`: a folder for each class, images with a table of labels, or arrays"
    client_folders = True

    image_column: str | None = setting(None, "The column of a table that names the images.")
    label_column: str | None = setting(None, "The column of a table that has the labels.")

    def load(self, data: DataSettings, progress: Progress) -> Loaded:
        root = user_path(data.root or "").resolve()
        found = self._classes(root, data, progress)
        return load_labelled(self.name, found, root, data, progress), root

    def _classes(self, root: Path, data: DataSettings, progress: Progress) -> Classes[Source]:
        if root.is_file() and root.suffix.lower() not in ARRAY_SUFFIXES:
            if root.suffix.lower() not in (*TABLE_SUFFIXES, ".txt"):
                raise DataError(
                    f"{root} is not a folder, a table of labels (CSV or xlsx) or an npz file. If "
                    "it is an archive, unpack it."
                )
            beside = with_suffix(list_files(root.parent, MOST_IMAGES), IMAGE_SUFFIXES)
            return self._listed({root: None}, images_among(beside, root.parent, progress), progress)
        files = [root] if root.is_file() else list_files(root, MOST_IMAGES)
        folders = {each.parent for each in with_suffix(files, IMAGE_SUFFIXES)}
        if not folders and (arrays := with_suffix(files, ARRAY_SUFFIXES)):
            if data.partition == "folders":
                raise DataError(f"Arrays name no clients. For {root}, choose another partition.")
            return read_arrays(arrays, root, progress)
        wants_table = len(folders) <= _MOST_HEAPS or self.image_column or self.label_column
        tables = _tables_among(files, root) if wants_table else {}
        images = images_among([each for each in files if each not in tables], root, progress)
        if tables:
            return self._listed(tables, images, progress)
        if self.image_column or self.label_column:
            raise DataError(f"{root} has no table, so leave out the settings that name columns.")
        if unread := with_suffix(files, TABLE_SUFFIXES):
            progress.warn(
                f"The folders in {root} are taken as the classes. If a table has the labels, name "
                f"it, as in data.root={unread[0]}"
            )
        return by_folder(images, root, progress, skip_loose=True)

    def _listed(
        self, tables: dict[Path, str | None], images: list[Path], progress: Progress
    ) -> Classes[Source]:
        columns = Columns(self.image_column, self.label_column)
        classes = read_label_tables(tables, images, columns, progress)
        if not classes:
            raise DataError(f"{first_of(list(tables))} labels no images. Add a row for each.")
        if unlisted := set(images).difference(*classes.values()):
            progress.warn(f"Left out, as no table gives a label: {first_of(sorted(unlisted))}.")
        return classes

    @classmethod
    def label(cls, data: DataSettings) -> str:
        return printable(Path(data.root or cls.name).name)

    @classmethod
    def problems(cls, data: DataSettings) -> Iterator[str]:
        yield from super().problems(data)
        if data.root is None:
            yield "data=folder needs data.root=FOLDER, with a folder of images for each class."


def _tables_among(files: Sequence[Path], root: Path) -> dict[Path, str | None]:
    """Return the only table, or else those of a split, each with the part that it lists."""
    # Excel keeps a lock file beside an open workbook, and a competition has a sample of answers.
    roles = {
        path: role_of(path.stem) or role_of(name_in(root, path.parent))
        for path in with_suffix(files, TABLE_SUFFIXES)
        if not path.name.startswith("~$") and "submission" not in path.name.lower()
    }
    if "train" in roles.values():
        roles = {path: role for path, role in roles.items() if role}
    if len(roles) > 1 and len(set(roles.values()) - {None}) < len(roles):
        raise DataError(
            f"{root} has several tables: {some_of([name_in(root, each) for each in roles])}. Name "
            f"the one with the labels, as in data.root={next(iter(roles))}"
        )
    return roles
