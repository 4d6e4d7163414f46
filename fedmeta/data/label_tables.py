"""Images whose classes a table gives: a row for each image, with its file's name and its label."""

import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from fedmeta.core.errors import DataError, printable
from fedmeta.core.progress import Progress
from fedmeta.data.layouts import grouped, role_of, some_of

if TYPE_CHECKING:
    from fedmeta.tables import Column, Table

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx")

# Columns' usual names, in lower case and with only their letters. The likeliest come first.
_FILES = ["filename", "file", "filepath", "imagepath", "path", "image", "imagename", "img", "fname"]
_FILES += ["imageid", "imgid"]
_LABELS = ["label", "labels", "class", "classname", "classid", "category", "wnid", "synset"]
_LABELS += ["target", "species"]
_SPLITS = ("split", "set", "subset", "dataset")

Row = tuple[str | None, str, Path]  # the part of a split, the label and the image


@dataclass(frozen=True)
class Columns:
    """The columns that the user has named. None: it is found by its name or its cells."""

    image: str | None = None
    label: str | None = None


def read_label_tables(
    tables: Mapping[Path, str | None], images: Sequence[Path], columns: Columns, progress: Progress
) -> dict[str, list[Path]]:
    """Return each class's images under its path, as folders would have them.

    `tables` gives the part of a split that each table lists, if any. A cell only chooses among
    `images`, so a table can reach no other file.
    """
    index, rows = _Index(images), dict[Path, Row]()
    for path, role in tables.items():
        with _blaming(path):
            for place, row in _rows(path, role, index, columns, progress):
                if rows.setdefault(row[2], row) is not row:
                    raise DataError(
                        f"In {place}, {printable(row[2].name)} is listed twice. Give each image "
                        "one row."
                    )
    return grouped(rows[image] for image in images if image in rows)


class _Index:
    """Finds an image by the end of its path, in any case, and with or without its suffix."""

    def __init__(self, images: Sequence[Path]) -> None:
        self.folder = Path(os.path.commonpath([each.parent for each in images]))
        self._ends: dict[tuple[str, ...], list[Path]] = {}
        self._whole: dict[tuple[str, ...], list[Path]] = {}
        for image in images:
            *folders, name = _parts("/".join(image.parts[len(self.folder.parts) :]))
            stem = name.rpartition(".")[0]
            # A spreadsheet saves the id 007 as 7.
            for last in {name, stem, re.sub(r"^0+(?=\d+$)", "", stem)}:
                self._whole.setdefault((*folders, last), []).append(image)
                for start in range(len(folders) + 1):
                    self._ends.setdefault((*folders[start:], last), []).append(image)

    def matches(self, cell: str) -> list[Path]:
        """A path that was written on another machine may start with folders that are not here."""
        parts = _parts(cell)
        ends = (parts[start:] for start in range(len(parts)))
        found = next((self._whole[end] for end in ends if end in self._whole), [])
        return self._ends.get(parts, found)

    def only_match(self, cell: str, table: Path, role: str | None, place: str) -> Path:
        found = self.matches(cell)
        if found[1:]:
            found = [each for each in found if each.is_relative_to(table.parent)] or found
            found = [each for each in found if role and role == self._role(each)] or found
            name = cell.replace("\\", "/").rpartition("/")[2]
            found = [each for each in found if name in (each.name, each.stem)] or found
        if not found:
            raise DataError(
                f"In {place}, {printable(cell)} is not in {self.folder}. Add the image, or delete "
                "the row."
            )
        if found[1:]:
            raise DataError(
                f"In {place}, {printable(cell)} could be {found[0]} or {found[1]}. Give its folder "
                "and its suffix too."
            )
        return found[0]

    def _role(self, image: Path) -> str | None:
        return role_of(str(image.parent.relative_to(self.folder)))


def _parts(path: str) -> tuple[str, ...]:
    parts = re.split(r"[\\/]", unicodedata.normalize("NFC", path).lower())
    return tuple(part for part in parts if part not in ("", "."))


def _rows(
    path: Path, role: str | None, index: _Index, columns: Columns, progress: Progress
) -> Iterator[tuple[str, Row]]:
    """Yield each row with its place in the table."""
    from fedmeta.tables import read_table

    table = read_table(path)
    files = _image_column(table, index, columns.image)
    split = _split_column(table)
    others = [n for n in table.names if n not in (files.name, split and split.name)]
    labels = _label_column(table, others, columns.label, is_optional=role == "test")
    if labels is None:
        progress.warn(f"Left out, as it has no labels: {path}.")
        return
    names, texts = _cells(files), _cells(labels)
    labels.note_lookalikes(sorted(set(texts)))
    progress.note(f"In {path}, '{files.name}' names the images and '{labels.name}' their classes.")
    for note in table.notes:
        progress.warn(f"{path}: {_without_flags(note)}")
    roles = map(role_of, _cells(split)) if split else [role] * len(table)
    for number, (name, label, part) in enumerate(zip(names, texts, roles, strict=True)):
        place = files.place(number)
        yield place, (part, label, index.only_match(name, path, part, place))


def _image_column(table: "Table", index: _Index, named: str | None) -> "Column":
    if named:
        return table.column(named)

    def names_images(name: str) -> bool:
        try:
            texts, _ = table.column(name).texts()
        except DataError:  # it matters only if this is the column
            return False
        return 2 * sum(bool(index.matches(text)) for text in texts) >= max(len(table), 1)

    # `id` does not decide among several, since it may number the rows as the files are numbered.
    fitting = list(filter(names_images, table.names))
    found = _usual(fitting, _FILES)[:1] or fitting or _usual(table.names, (*_FILES, "id"))[:1]
    if len(found) != 1:
        raise DataError(
            f"Cannot tell which of its columns names the images in {index.folder}: "
            f"{some_of(table.names)}. Name it with data.image_column=NAME."
        )
    return table.column(found[0])


def _split_column(table: "Table") -> "Column | None":
    columns = map(table.column, _usual(table.names, _SPLITS))
    return next((each for each in columns if all(map(role_of, each.texts()[0]))), None)


def _label_column(
    table: "Table", others: list[str], named: str | None, *, is_optional: bool
) -> "Column | None":
    """A competition's table of test images has no labels, or empty ones."""
    if named:
        is_there = _letters(named) in map(_letters, table.names)
        found = [named] if is_there or not is_optional else []
    else:
        found = _usual(others, _LABELS)[:1] or others
    if is_optional and all(table.column(name).missing.all() for name in found):
        return None
    if len(found) != 1:
        raise DataError(
            f"Cannot tell which of its columns has the labels: {some_of(table.names)}. Name it "
            "with data.label_column=NAME."
        )
    return table.column(found[0])


def _usual(names: Sequence[str], usual: Sequence[str]) -> list[str]:
    return [name for each in usual for name in names if _letters(name) == each]


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _cells(column: "Column") -> list[str]:
    """Return the cells as they are written, since 1.1 and 1.10 may be two classes."""
    if column.missing.any():
        place = column.place(int(column.missing.argmax()))
        raise DataError(f"The cell in {place} is empty. Fill it, or delete the row.")
    texts, codes = column.texts()
    if all(re.fullmatch(r"-?\d+(\.0+)?", text) for text in texts):  # integers that became floats
        texts = [text.partition(".")[0] for text in texts]
    return [texts[code] for code in codes]


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(f"Cannot use {path}. {_without_flags(str(error))}") from error


def _without_flags(message: str) -> str:
    """The reader may end with advice on flags that a run does not have."""
    if not (flag := re.search(r" --(columns|decimal|delimiter|encoding|missing|sheet)\b", message)):
        return message
    said = message[: flag.start()].rpartition(". ")[0]
    return f"{said}. To be read for certain, save it as one sheet or UTF-8 CSV, with a header."
