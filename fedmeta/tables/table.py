"""A table, and reading one from a file."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from fedmeta.core.errors import printable
from fedmeta.tables import limits
from fedmeta.tables.body import find_body
from fedmeta.tables.cells import folded, tidy
from fedmeta.tables.column import Column
from fedmeta.tables.delimited import read_delimited
from fedmeta.tables.errors import TableError, listed, quoted
from fedmeta.tables.format import TableFormat
from fedmeta.tables.grid import Grid
from fedmeta.tables.header import find_header
from fedmeta.tables.strict import check_layout


class Table:
    """Named columns of equal length. A cell is checked only when its column is asked for.

    Attributes:
        names: The columns' names, in order.
        notes: What the reader skipped or guessed, in sentences for the user.
        on_note: Called with each later note, about a guess that is made when a column is used.
    """

    def __init__(self, body: Grid, names: dict[int, str], format: TableFormat, notes: list[str]):
        self.names, self.notes = list(names.values()), notes
        self.on_note: Callable[[str], None] = notes.append
        self._body, self._names, self._format = body, names, format
        self._columns: dict[int, Column] = {}

    def __len__(self) -> int:
        return len(self._body)

    def column(self, name: str) -> Column:
        """Return the column of this name. Case and spacing are ignored if none matches exactly."""
        found = [i for i, each in self._names.items() if each == tidy(name).strip()]
        found = found or [i for i, each in self._names.items() if folded(each) == folded(name)]
        if not found:
            words = [word.strip('"') for each in self.names for word in folded(each).split()]
            is_spaced = folded(name) in words and len(words) > len(self.names)
            raise TableError(
                f"The table has no column {quoted(name)}. Its columns are {listed(self.names, 40)}."
                + (" If spaces separate them, give --delimiter space." if is_spaced else "")
            )
        codes = self._body.codes
        if unlike := [i for i in found[1:] if (codes[:, i] != codes[:, found[0]]).any()]:
            raise TableError(
                f"Columns {found[0] + 1} and {unlike[0] + 1} are both named {quoted(name)}, and "
                "they differ. Rename one of them."
            )
        if (at := found[0]) not in self._columns:
            self._columns[at] = Column(self._body, self._names, at, self._format, self._note)
        return self._columns[at]

    def _note(self, note: str) -> None:
        self.on_note(note)


def read_table(path: str | os.PathLike[str], format: TableFormat | None = None) -> Table:
    """Read delimited text or an xlsx workbook, told apart by content, from a file or a pipe.

    Example:
        >>> table = read_table("loans.csv", TableFormat(decimal=","))
        >>> table.column("income").numbers().mean()

    Raises:
        TableError: The file is not a table, is past a limit, or can be read in two ways.
    """
    format, notes = format or TableFormat(), list[str]()
    content = _read_bytes(Path(path))
    if workbook := content.startswith(b"PK\x03\x04"):
        from fedmeta.tables.workbook import read_workbook  # openpyxl is slow to import

        grid = read_workbook(content, format.sheet, notes)
    elif format.sheet is not None:
        raise TableError(f"{printable(path)} is not an xlsx workbook. Leave out --sheet.")
    else:
        grid, delimiter = read_delimited(content, format, notes)
        format = replace(format, delimiter=delimiter)
    if not len(grid):
        raise TableError(f"{printable(path)} is empty. Name a file that holds a table.")
    header = find_header(grid, format.columns, notes)
    body = find_body(grid, header, notes)
    if format.strict:
        check_layout(grid, header, body, named=format.columns is not None, workbook=workbook)
    return Table(body, header.names, format, notes)


def _read_bytes(path: Path) -> bytes:
    """Read a file or a pipe, once and no further than the limit."""
    if path.is_dir():
        raise TableError(f"{printable(path)} is a folder. Name a CSV or xlsx file.")
    try:
        with path.open("rb") as file:
            content = file.read(limits.BYTES + 1)
    except OSError as error:
        raise TableError(f"Cannot read {printable(path)}: {error.strerror}.") from None
    limits.check(len(content), limits.BYTES, "bytes")
    return content
