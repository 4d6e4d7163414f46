"""The cells of a file before its header is known. Each distinct cell is stored once."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count, islice
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedmeta.tables import limits
from fedmeta.tables.errors import TableError, quoted

Cell = str | float  # only a workbook has cells that are known to be numbers
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]

_CHUNK = 256  # rows; larger chunks make the garbage collector slow


@dataclass(frozen=True)
class Grid:
    """The rows that are not blank.

    Attributes:
        texts: The distinct cells, without spaces round them. Shape (distinct,).
        typed: Which of these a workbook stored as numbers. Shape (distinct,).
        codes: Each cell's index in `texts`, where 0 is the empty cell. Shape (rows, columns).
        rows: Each row's number in the file, from 1.
        widths: How many cells each row was written with.
        emptied: The numbers of the blank rows that a text file wrote as cells, such as `""`.
        lengths: How many cells each row of the file was written with, blank rows included.
        code_page: The encoding, if it is a guess that a strict reading must not rely on.
    """

    texts: NDArray[np.object_]
    typed: Mask
    codes: NDArray[np.int32]
    rows: Indices
    widths: Indices
    emptied: Indices
    lengths: Indices
    code_page: str | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: slice | Mask | Indices) -> Self:
        return replace(
            self, codes=self.codes[which], rows=self.rows[which], widths=self.widths[which]
        )

    @property
    def positions(self) -> range:
        return range(self.codes.shape[1])

    def where(self, codes: NDArray[np.int32], test: Callable[[str], bool]) -> Mask:
        """Return which of these cells pass the test, which sees each distinct text once."""
        distinct, inverse = np.unique(codes, return_inverse=True)
        return np.fromiter(map(test, self.texts[distinct]), bool, len(distinct))[inverse]

    def row(self, index: int) -> list[str]:
        return list(self.texts[self.codes[index]])

    def show(self, index: int) -> str:
        return quoted(", ".join(filter(None, self.row(index))))

    def note(self, what: str) -> str:
        """Return a sentence that says what was done with these rows."""
        more = f", and {len(self) - 1:,} more" if len(self) > 1 else ""
        return f"{what}: row {self.rows[0]} ({self.show(0)}){more}."

    def refuse(self, fault: str, remedy: str) -> None:
        """Raise an error that shows the first of these rows, if there is one."""
        if len(self):
            raise TableError(f"Row {self.rows[0]} {fault}: {self.show(0)}. {remedy}")


def gather(rows: Iterable[Sequence[Cell]], *, workbook: bool = False) -> Grid:
    """Build a grid from all rows of a file. Blank rows are needed to number the others."""
    known: defaultdict[Cell, int] = defaultdict(count(1).__next__, {"": 0})
    pieces, lengths, remaining = [np.empty(0, np.int32)], list[int](), iter(rows)
    while chunk := list(islice(remaining, _CHUNK)):
        lengths.extend(map(len, chunk))
        limits.check(len(lengths), limits.ROWS, "rows")
        limits.check(max(lengths[-_CHUNK:]), limits.COLUMNS, "columns")
        pieces.append(np.fromiter(map(known.__getitem__, chain.from_iterable(chunk)), np.int32))

    typed = np.zeros(len(known), bool)
    written: Iterable[Any] = known
    if workbook:
        typed[:] = [not isinstance(cell, str) for cell in known]
        written = (c if isinstance(c, str) else repr(c).removesuffix(".0") for c in known)
    texts = np.fromiter(map(str.strip, written), object, len(known))
    sizes = np.fromiter(map(len, texts), np.intp, len(texts))
    flat, widths = np.concatenate(pieces), np.array(lengths, np.intp)
    flat[(sizes == 0)[flat]] = 0

    numbers, width = np.flatnonzero(widths) + 1, int(widths.max(initial=0))
    widths = widths[widths > 0]
    limits.check(len(widths) * width, limits.CELLS, "cells")
    codes = np.zeros((len(widths), width), np.int32)
    codes[np.arange(width) < widths[:, None]] = flat
    if workbook:  # a sheet leaves out a row's last cells if they are empty
        widths[:] = width
    filled = np.asarray(codes.any(axis=1))
    emptied = numbers[:0] if workbook else numbers[~filled]  # a sheet keeps cells for their style
    grid = Grid(texts, typed, codes, numbers, widths, emptied, np.array(lengths, np.intp))[filled]
    if sizes.max() > limits.CELL_LENGTH:
        index, position = np.argwhere((sizes > limits.CELL_LENGTH)[grid.codes])[0]
        raise TableError(
            f"Row {grid.rows[index]}, column {position + 1} has more than {limits.CELL_LENGTH:,} "
            f"characters, which is the limit: {quoted(grid.row(index)[position])}. "
            "Shorten the cell, or close its quote."
        )
    return grid
