"""Refuse a layout in which one row could decide whether other rows are data.

Differential privacy needs this: of two files that differ in one row, either one is refused, or all
of their other rows are read alike. So a row may be skipped only for what it holds itself. The
decimal mark, the delimiter, the encoding and quotes are held to the same rule where they are read.
"""

import numpy as np

from fedmeta.tables import numbers
from fedmeta.tables.body import REMARK, first_cells, labelled_rows, repeated_headers
from fedmeta.tables.cells import folded
from fedmeta.tables.errors import TableError
from fedmeta.tables.grid import Grid, Indices
from fedmeta.tables.header import Header


def check_layout(grid: Grid, header: Header, body: Grid, *, named: bool, workbook: bool) -> None:
    """Check the rows that were skipped and kept. `named` says that `--columns` was given."""
    _check_titles(grid, header, named)
    if named and list(header.names) != list(range(len(header.names))):
        _check_positions(header, body)
    below = grid[header.start :]
    skipped = below[~np.isin(below.rows, body.rows)]
    if len(header.names) == 1:
        _refuse(skipped, "a footnote or data", "Delete it, or the blank row above it.")
        blank = _blank_ends(grid, header, body)
    else:
        _check_summaries(below[~repeated_headers(below, header)], header, body)
        blank = _blank_rows(grid, header, body, workbook)
    if len(blank):
        raise TableError(
            f"Row {blank[0]} is blank, so it could be spacing or a person with no values. "
            "Delete the blank rows, or put ? in a cell of each one that is a person."
        )


def _refuse(rows: Grid, doubt: str, remedy: str) -> None:
    rule = "A private answer cannot let other rows decide that."
    rows.refuse(f"could be {doubt}", f"{rule} {remedy}")


def _check_titles(grid: Grid, header: Header, named: bool) -> None:
    titles, names = grid[: header.titles], set(map(folded, header.names.values()))
    if named:  # a row with too few cells cannot be a person's
        _refuse(
            titles[titles.widths >= len(names)],
            "a title or data",
            "Delete it, or leave out --columns if the table has a header.",
        )
    has_name = [bool(names & set(map(folded, titles.row(i)))) for i in range(len(titles))]
    _refuse(
        titles[np.array(has_name, bool)], "a title or the header", "Delete it if it is a title."
    )


def _check_positions(header: Header, body: Grid) -> None:
    """Blank columns get no name from `--columns`, so one cell must not make a column count."""
    for position in header.names:
        if len(filled := body[body.codes[:, position] != 0]) == 1:
            doubt = f"the one row that fills column {position + 1}, or have a stray cell"
            _refuse(filled, doubt, "Name the blank columns too in --columns.")


def _check_summaries(below: Grid, header: Header, body: Grid) -> None:
    """Allow a total or a footnote to be skipped only if it would be refused rather than read."""
    kept, labels = np.isin(below.rows, body.rows), first_cells(below)
    recurrences = np.bincount(labels)[labels]
    remark = np.count_nonzero(below.codes, axis=1) == 1
    remark[remark] = below.where(labels[remark], lambda text: bool(REMARK.match(text)))
    total = labelled_rows(below)
    for index in np.flatnonzero(total).tolist():
        total[index] = any(map(numbers.is_number, below.row(index)))
    too_short = below.widths <= max(header.names)
    _refuse(
        below[~kept & ~(too_short | remark | (total & (recurrences == 1)))],
        "a footnote, a total or data",
        "Delete it. If it is data, move it up and put ? in its empty cells.",
    )
    _refuse(below[kept & remark], "a footnote or data", "Delete it, or put ? in its empty cells.")
    # One added row can move a total one place from the end, and repeat its label once.
    near_end = np.isin(below.rows, [*body.rows[:2], *body.rows[-2:]])
    _refuse(
        below[near_end & total & (recurrences <= 2)],
        "a total or data",
        "Delete it. If it is data, move it to the middle of the table.",
    )


def _blank_rows(grid: Grid, header: Header, body: Grid, workbook: bool) -> Indices:
    """Find the rows of empty cells that may be people. Skipping them would show how many are."""
    top = grid.rows[header.start - 1] if header.start else 0
    if workbook:
        return np.setdiff1d(np.arange(top + 1 if top else body.rows[0], body.rows[-1]), grid.rows)
    # A line with no delimiter is nobody's row, and several blank rows at the end are left over.
    blank = grid.emptied[(grid.emptied > top) & (grid.lengths[grid.emptied - 1] > 1)]
    is_last = len(blank) == 1 and body.rows[-1] == grid.rows[-1]
    return blank if is_last else blank[blank < body.rows[-1]]


def _blank_ends(grid: Grid, header: Header, body: Grid) -> Indices:
    """In one column, find blank rows whose counting as missing cells hangs on one filled row.

    Blank rows at the end are skipped, so those above the last value would be too if it were empty.
    """
    before = np.arange(1, 1 if header.start else body.rows[0])
    above_last = np.arange(grid.rows[-2:][0] + 1, grid.rows[-1])
    return np.concatenate([before, np.setdiff1d(above_last, grid.emptied)])
