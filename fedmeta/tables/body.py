"""Decide which rows below the header are data. Every row that is skipped gets a note."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from fedmeta.tables.cells import is_missing
from fedmeta.tables.errors import TableError, listed
from fedmeta.tables.grid import Grid, Mask
from fedmeta.tables.header import Header, is_value
from fedmeta.tables.totals import without_totals

_REMARK = re.compile(r"#\s|(sources?|notes?) ?:|\([0-9]+ rows?\b.*\)$", re.IGNORECASE)
_MOST_FOOTNOTES = 20
_SHORT_BLOCK = 10


def find_body(grid: Grid, header: Header, notes: list[str]) -> Grid:
    body, single = grid[header.start :], len(header.names) == 1
    if len(body) and (repeated := _repeats(body, header)).any():
        if single:
            notes.append(body[repeated].note("Read as data, though it repeats the header"))
        else:
            notes.append(body[repeated].note("Skipped as a repeated header"))
            body = body[~repeated]
    if count := _count_footnotes(body, all if single else any):
        notes.append(body[-count:].note("Skipped as a footnote"))
        body = body[:-count]
    elif single and (count := _count_footnotes(body, lambda signs: signs[1])):
        notes.append(body[-count:].note("Read as data, though it could be a footnote"))
    if not len(body):
        raise TableError(
            f"The table has a header, {listed(list(header.names.values()))}, but no rows of data. "
            "If that row is data, name the columns with --columns."
        )
    _refuse_ragged(body, header)
    body = without_totals(body, notes)
    steps = np.diff(body.rows)
    gaps = np.flatnonzero(steps > steps.min(initial=body.rows[-1]))
    if len(gaps) and len(block := body[gaps[0] + 1 :]) <= min(_SHORT_BLOCK, len(body) // 2):
        notes.append(block.note("Read as data, though set apart by a blank row"))
    if len(header.names) > 2 and (lone := np.count_nonzero(body.codes, axis=1) == 1).any():
        notes.append(body[lone].note("Read as data, though only one cell is filled"))
    unnamed = [i + 1 for i in np.flatnonzero(body.codes.any(axis=0)) if i not in header.names]
    if unnamed:
        notes.append(f"Skipped for lack of a name: column {', '.join(map(str, unnamed))}.")
    return _settle_blanks(grid, header, body, notes)


def _repeats(body: Grid, header: Header) -> Mask:
    """Find the rows that repeat the header, as in files that were joined."""
    found = np.ones(len(body), bool)
    # A low code in the last row marks a column of few distinct cells, which is quick to search.
    for position in sorted(header.names, key=body.codes[-1].__getitem__):
        name = header.names[position].casefold()
        found[found] = body.where(body.codes[found, position], partial(_is_name, name))
    return found


def _is_name(name: str, text: str) -> bool:
    return text.casefold() == name


def _count_footnotes(body: Grid, enough: Callable[[tuple[bool, bool]], bool]) -> int:
    """Count the last rows that are footnotes, each with a single piece of text.

    `enough` decides whether a row starts them, from two signs: it has a blank row above it, and it
    begins with a word such as `Source:`.
    """
    count = 0
    for index in range(len(body) - 1, 0, -1)[:_MOST_FOOTNOTES]:
        (position, text), *others = ((i, cell) for i, cell in enumerate(body.row(index)) if cell)
        above = body.codes[:index, position]
        if others or is_value(text) or is_missing(text) or body.codes[index, position] in above:
            break
        gaps = np.diff(body.rows[max(index - 2, 0) : index + 1])
        if enough((bool(gaps[-1] > gaps.min()), bool(_REMARK.match(text)))):
            count = len(body) - index
    return count


def _refuse_ragged(body: Grid, header: Header) -> None:
    """Refuse a row whose cells may have moved to the wrong columns."""
    reach = max(header.names) + 1
    usual = int(np.bincount(body.widths).argmax())
    # A spare delimiter at a row's end is harmless, unless an empty last cell could explain it.
    empty_end = body.codes[:, reach - 1] == 0
    spare = body.widths > max(usual, header.width)
    long = spare & empty_end[~spare].any()
    long |= body.codes[:, reach:].any(axis=1) & ((body.widths != usual) | (usual != header.width))
    short = (body.widths < reach) | ((body.widths < usual) & empty_end)
    if (wrong := long | short).any():
        index = int(wrong.argmax())
        width = int(body.widths[index])
        expected = next((each for each in (header.width, usual) if each != width), reach)
        remedy = (
            "Add a delimiter for each missing value, or delete the row."
            if short[index]
            else "Put quotes round a cell that holds the delimiter, or name every column."
        )
        raise TableError(
            f"Row {body.rows[index]} has {width} cell{'s' * (width != 1)}, not {expected}: "
            f"{body.show(index)}. {remedy}"
        )


def _settle_blanks(grid: Grid, header: Header, body: Grid, notes: list[str]) -> Grid:
    """Note the blank rows among the data. In a table of one column, keep them as missing cells."""
    top = int(grid.rows[header.start - 1]) if header.start else 0
    inside = np.arange(top + 1 if top else body.rows[0], body.rows[-1])
    written = grid.emptied[grid.emptied > top]
    if body.rows[-1] != grid.rows[-1]:  # the last ones only set a total or a footnote apart
        written = written[written < body.rows[-1]]
    if not len(blank := np.union1d(inside[~np.isin(inside, grid.rows)], written)):
        return body
    where = f"row {blank[0]}" + (f", and {len(blank) - 1:,} more" if len(blank) > 1 else "")
    if len(header.names) > 1:
        notes.append(f"Skipped as blank: {where}. To count one, put ? in a cell of it.")
        return body
    steps = np.diff(grid.rows[max(header.start - 1, 0) :])
    if len(steps) > 1 and steps.min() > 1 and not len(written):
        raise TableError(
            f"Row {blank[0]} is blank, as is one between any two rows, so they could be spacing "
            "or missing cells. Delete the blank rows, or put ? in them."
        )
    notes.append(f"Read as a missing cell: blank {where}. Delete any that is only spacing.")
    places = np.searchsorted(body.rows, blank)
    codes, rows = np.insert(body.codes, places, 0, axis=0), np.insert(body.rows, places, blank)
    return replace(body, codes=codes, rows=rows, widths=np.full(len(rows), header.width))
