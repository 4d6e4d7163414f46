"""Find the header below any title rows, or tell that the table has none."""

import re
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from fedmeta.tables import numbers
from fedmeta.tables.cells import DECISIONS, folded, is_missing
from fedmeta.tables.errors import TableError, listed, quoted
from fedmeta.tables.grid import Grid

_SAMPLE_ROWS = 200
_MOST_TITLES = 50
_ALSO_NAMES = frozenset({"y", "n", "t", "f", "no"})  # decisions that may also name a column
_DATE = re.compile(r"[0-9]{1,4}([-/.:][0-9]{1,4}){1,2}([ T][0-9:.]+Z?)?")


class Header(NamedTuple):
    names: dict[int, str]  # by position, without the columns that have no name
    start: int  # the index of the first row of data
    width: int  # the number of cells in the header, or in a usual row if there is no header
    titles: int  # the number of rows above the header, or above the data if there is no header


def is_value(text: str) -> bool:
    """Tell whether a cell is a number, a date or a decision. Names and titles rarely are."""
    return numbers.is_number(text) or text.lower() in DECISIONS or bool(_DATE.fullmatch(text))


def find_header(grid: Grid, columns: Sequence[str] | None, notes: list[str]) -> Header:
    """Return the file's own header, or `columns` if it has none. Titles above it get a note."""
    top = _TopRows(grid[:_SAMPLE_ROWS])
    index = top.likeliest_header()
    names = {position: cell for position, cell in enumerate(top.cells[index]) if cell}
    if columns is None and top.is_data(index):
        raise TableError(
            f"Row {grid.rows[index]} looks like data, not a header: "
            f"{listed(list(names.values()))}. Name the {len(names)} columns with "
            "--columns A,B,... If it is the header, repeat its names there."
        )
    if columns is None or list(map(folded, names.values())) == list(map(folded, columns)):
        names = dict(zip(names, columns or names.values(), strict=True))
        titles, header = index, Header(names, index + 1, int(grid.widths[index]), index)
    else:
        titles = top.count_titles() if len(columns) > 1 else 0
        for each in (index, titles):
            shared = set(map(folded, top.cells[each])) & set(map(folded, columns))
            if top.is_header(each) or (2 * len(shared) > len(columns) and not top.is_data(each)):
                raise TableError(
                    f"Row {grid.rows[each]} looks like a header, with other names than --columns "
                    f"gives: {listed([cell for cell in top.cells[each] if cell])}. "
                    "Leave out --columns. If the row is data, put a header above it."
                )
        header = _name_columns(grid, titles, columns)
        alike, _, new = top.compare(titles)
        if new and not alike:
            notes.append(grid[titles:][:1].note("Read as data, though it could be a header"))
    if titles:
        notes.append(grid[:titles].note("Skipped as a title"))
    return header


def _name_columns(grid: Grid, start: int, columns: Sequence[str]) -> Header:
    """Give the names to the first columns, or else to those that are not blank."""
    body, count = grid[start:], len(columns)
    width = int(np.bincount(body.widths).argmax())
    used = np.flatnonzero(body.codes[body.widths == width].any(axis=0)).tolist()
    positions = range(count) if used[-1] < count <= width else used
    if len(positions) != count:
        raise TableError(
            f"--columns names {count} columns, but the table has {len(used)}. "
            "Name every column in order, or give the right --delimiter."
        )
    return Header(dict(zip(positions, columns, strict=True)), start, width, start)


class _TopRows:
    """The first rows of a grid. Each is judged by comparing it with the rows below it."""

    def __init__(self, grid: Grid) -> None:
        self.grid, self._filled = grid, grid.codes != 0
        self.cells = [grid.row(index) for index in range(len(grid))]
        self.compare = cache(self._compare)

    def likeliest_header(self) -> int:
        """Return the first row that has a cell in each of the columns that are usually filled."""
        wide = self._filled[self._filled.sum(axis=1) > 1]
        rows = wide if len(wide) else self._filled
        usual = rows[len(rows) // 2 :].mean(axis=0) >= 0.5
        share = self._filled[:_MOST_TITLES, usual].sum(axis=1) / max(usual.sum(), 1)
        full = np.flatnonzero(share == share.max()).tolist()
        index: int = full.pop(0)
        for later in full:
            if not self._is_set_apart(index):
                break
            if self.is_header(later) or self._is_set_apart(later):
                index = later
        if not self.is_header(index):
            # A header may leave a column unnamed, as pandas does its index.
            for earlier in reversed(range(index)):
                several = self._filled[earlier].sum() > 1 or not self._filled[earlier, 0]
                is_header = self.is_header(earlier) or self._heads_an_index(earlier)
                if share[earlier] >= 0.5 and several and is_header:
                    return earlier
        return index

    def _heads_an_index(self, index: int) -> bool:
        """Tell whether a row has no name above row numbers. Over texts, little else shows that."""
        first, *below = (cells[0] for cells in self.cells[index:])
        are_numbers = all(map(str.isdigit, below)) and len(set(below)) == len(below)
        return not first and are_numbers and not self.compare(index)[0]

    def _is_set_apart(self, index: int) -> bool:
        """Tell whether a row is a remark, such as `Exported:,Monday`, above a header."""
        first = next(filter(None, self.cells[index]))
        gap = np.diff(self.grid.rows[index : index + 2]).sum() > 1
        marked = first.startswith("#") or first.endswith(":") or gap
        if self.cells[index] in self.cells[index + 1 :]:
            return False  # the later header is a repeat of this one
        return bool(marked) and any(map(self.is_header, range(index + 1, len(self.cells))[:5]))

    def count_titles(self) -> int:
        """Count the first rows that hold one piece of text, in a table without a header."""
        for index, cells in enumerate(self.cells[: min(_MOST_TITLES, len(self.cells) - 1)]):
            if self._filled[index].sum() > 1 or self.is_data(index):
                return index
            text = next(filter(None, cells))
            if is_missing(text) or cells in self.cells[index + 1 :]:
                return index
            if self.grid.widths[index] > 1 and not self.compare(index)[1]:
                raise TableError(
                    f"Row {self.grid.rows[index]} has only {quoted(text)}, and could be a title "
                    "or data. Delete the row, or put ? in its empty cells."
                )
        return min(_MOST_TITLES, len(self.cells) - 1)

    def is_data(self, index: int) -> bool:
        alike, unlike, _ = self.compare(index)
        return alike > 0 and alike >= unlike

    def is_header(self, index: int) -> bool:
        alike, unlike, new = self.compare(index)
        return alike == 0 and (unlike > 0 or new > 1)

    def _compare(self, index: int) -> tuple[int, int, int]:
        """Count a row's cells that are like their column, unlike it, and a new category in it."""
        row, alike, unlike, new = self.cells[index], 0, 0, 0
        below = [other for other in self.cells[index + 1 :] if other != row]
        for position, cell in enumerate(row):
            if is_missing(cell):
                continue
            column = [other[position] for other in below if not is_missing(other[position])]
            if cell in column:
                alike += 1
            elif 2 * sum(map(is_value, column)) > len(column):
                like = is_value(cell) and cell.lower() not in _ALSO_NAMES
                alike, unlike = alike + like, unlike + (not like)
            elif column and 3 * len(set(column)) <= len(column):
                new += 1
        return alike, unlike, new
