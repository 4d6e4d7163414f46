"""Decide which rows below the header are data. Every row that is skipped gets a note.

Repeated headers, footnotes and blank rows are not data. Nor are totals, which would count twice.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from fedmeta.tables import numbers
from fedmeta.tables.cells import is_missing
from fedmeta.tables.errors import TableError, listed
from fedmeta.tables.grid import Grid, Indices, Mask
from fedmeta.tables.header import Header, is_value

REMARK = re.compile(r"#\s|(sources?|notes?) ?:|\([0-9]+ rows?\b.*\)$", re.IGNORECASE)
_A_SUMMARY = "looks like a summary, not data"
_MOST_FOOTNOTES = 20
_SHORT_BLOCK = 10
_SAMPLE_ROWS = 200
_SUMMARY = re.compile(
    r"(?i)((grand |sub-?)?totals?|sum|summe|gesamt|totaal|totale|average|mean)( ?\(.*\))?:?"
)
_STATISTIC = re.compile(r"(?i)(n|count|min(imum)?|max(imum)?|median|sd|std(ev)?|variance):?")
# A text that only starts like a total is weaker evidence, as in `Total knee replacement`.
_PREFIX = re.compile(r"(?i)(grand |sub-?)?(total(?!ly)|totaal)|gesamt")
_ROUNDING = 1e-3  # a spreadsheet adds the values, but saves them as they are shown
_BEYOND_CHANCE = 8  # fewer numbers may add up to the last by chance, as in 1, 2, 3


def find_body(grid: Grid, header: Header, notes: list[str]) -> Grid:
    body, single = grid[header.start :], len(header.names) == 1
    if len(body) and (repeated := repeated_headers(body, header)).any():
        if single:
            notes.append(body[repeated].note("Read as data, though it repeats the header"))
        else:
            notes.append(body[repeated].note("Skipped as a repeated header"))
            body = body[~repeated]
    if count := _count_footnotes(body, all if single else any):
        notes.append(body[-count:].note("Skipped as a footnote"))
        body = body[:-count]
    elif single and (count := _count_footnotes(body, lambda signs: signs[1])):
        body[-count:].refuse(
            "could be a footnote or data", "Delete it, or move it up if it is data."
        )
    if not len(body):
        raise TableError(
            f"The table has a header, {listed(list(header.names.values()))}, but no rows of data. "
            "If that row is data, name the columns with --columns."
        )
    _refuse_ragged(body, header)
    if not single:
        _refuse_units(body)
    body = _without_totals(body, notes)
    steps = np.diff(body.rows)
    gaps = np.flatnonzero(steps > steps.min(initial=body.rows[-1]))
    if len(gaps) and len(block := body[gaps[0] + 1 :]) <= min(_SHORT_BLOCK, len(body) // 2):
        statistics = block[block.where(first_cells(block), lambda t: bool(_STATISTIC.fullmatch(t)))]
        statistics.refuse(_A_SUMMARY, "Delete it. If it is data, delete the blank row above it.")
        notes.append(block.note("Read as data, though set apart by a blank row"))
    if len(header.names) > 2 and (lone := np.count_nonzero(body.codes, axis=1) == 1).any():
        notes.append(body[lone].note("Read as data, though only one cell is filled"))
    unnamed = [i + 1 for i in np.flatnonzero(body.codes.any(axis=0)) if i not in header.names]
    if unnamed:
        notes.append(f"Skipped for lack of a name: column {', '.join(map(str, unnamed))}.")
    return _settle_blanks(grid, header, body, notes)


def repeated_headers(body: Grid, header: Header) -> Mask:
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
        if enough((bool(gaps[-1] > gaps.min()), bool(REMARK.match(text)))):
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
        cells = "1 cell" if width == 1 else f"{width} cells"
        body[wrong].refuse(f"has {cells}, not {expected}", remedy)


def _refuse_units(body: Grid) -> None:
    """Refuse a first row that has no number, but has text above columns of numbers, such as kg."""
    first, below = body.row(0), body[1:_SAMPLE_ROWS]
    if any(map(numbers.is_number, first)):
        return
    filled = [position for position, cell in enumerate(first) if not is_missing(cell)]
    units = 0
    for position in filled:
        cells = [cell for cell in below.texts[below.codes[:, position]] if not is_missing(cell)]
        units += len(cells) > 1 and all(map(numbers.is_number, cells))
    if units > 1 or units == len(filled) == 1:
        remedy = "Delete it. If it is data, move it down."
        body.refuse("looks like units or a second header, not data", remedy)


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


def _without_totals(body: Grid, notes: list[str]) -> Grid:
    """Drop a first or last row of labelled totals, and refuse or note any other likely summary."""
    labelled = labelled_rows(body)
    doubtful = labelled & ~_categories(body, labelled)
    for index in (len(body) - 1, 0):
        if doubtful[index] and max(_addends(body, np.array([index]), body.positions)) > 1:
            notes.append(body[index : index + 1].note("Skipped as a row of totals"))
            others = np.arange(len(body)) != index
            body, labelled, doubtful = body[others], labelled[others], doubtful[others]
            break
    suspect = _suspects(body, doubtful)
    if not suspect.any() and (addends := _last_row_addends(body)):
        bare = all(numbers.is_number(cell) for cell in body.row(-1) if cell)
        gaps = (body.codes[-1] == 0) & body.codes[:-1].all(axis=0)
        suspect[-1] = addends >= _BEYOND_CHANCE or (bare and gaps.any())
        notes.append(body[-1:].note("Read as data, though it holds the sums of the rows above"))
    remedy = "Delete it. If it is data, move it up and put ? in its empty cells."
    body[suspect].refuse(_A_SUMMARY, remedy)
    if labelled.any():
        notes.append(body[labelled].note("Read as data, though labelled as a summary"))
    return body


def first_cells(body: Grid) -> NDArray[np.int32]:
    return np.asarray(body.codes[np.arange(len(body)), (body.codes != 0).argmax(axis=1)])


def labelled_rows(body: Grid) -> Mask:
    """Find the rows whose first filled cell is a word such as `Total`."""
    return body.where(first_cells(body), lambda t: bool(_PREFIX.match(t) or _SUMMARY.fullmatch(t)))


def _has_gaps(body: Grid, labelled: Mask) -> Mask:
    """Find the rows with an empty cell in a column that every row without a label fills."""
    return np.asarray(((body.codes == 0) & body.codes[~labelled].all(axis=0)).any(axis=1))


def _categories(body: Grid, labelled: Mask) -> Mask:
    """Find the rows whose label, such as `average`, recurs in full rows that are not sums."""
    rows, found = np.flatnonzero(labelled), np.zeros(len(body), bool)
    _, label, counts = np.unique(first_cells(body[rows]), return_inverse=True, return_counts=True)
    if counts.max(initial=0) > 1:
        full = ~_has_gaps(body, labelled)[rows]
        fulls = np.bincount(label, full)
        is_category = (counts > 1) & (fulls > 0)
        for position in body.positions:
            addends = _addends(body, rows, [position]) * full
            mostly_sums = 2 * np.bincount(label, addends > 0) > fulls
            is_category &= ~(mostly_sums & (np.bincount(label, addends > 1) > 0))
        found[rows] = is_category[label]
    return found


def _suspects(body: Grid, labelled: Mask) -> Mask:
    """Find the labelled rows that end the table with numbers, have empty cells, or recur."""
    if labelled.all() or not labelled.any():
        return np.zeros(len(body), bool)
    first = int(labelled.argmax())
    label, *rest = filter(None, body.row(first))
    if labelled[first:].all() and _SUMMARY.fullmatch(label) and any(map(numbers.is_number, rest)):
        return labelled
    codes = first_cells(body)
    return np.asarray(labelled & (_has_gaps(body, labelled) | (np.bincount(codes)[codes] > 1)))


def _last_row_addends(body: Grid) -> int:
    """Return the most addends of a number in the last row, or 0 unless each of them is a sum."""
    most = 0
    for position, cell in enumerate(body.row(-1)):
        sample = (
            next(_readings(body[-_SAMPLE_ROWS:], position), [0]) if numbers.is_number(cell) else [0]
        )
        if not sample[-1]:
            continue
        # The sample nearly always settles it, and saves parsing a column that is not asked for.
        if min(sample) >= 0 and max(sample) > sample[-1]:
            return 0
        if (addends := _addends(body, np.array([len(body) - 1]), [position])[0]) < 2:
            return 0
        most = max(most, addends)
    return most


def _addends(body: Grid, rows: Indices, positions: Iterable[int]) -> Indices:
    """For each of `rows`, count the numbers that add up to its cell in one of these columns.

    The numbers are those up to the next of `rows`, either above or below. The count is 0 if neither
    block adds up.
    """
    most, blocks = np.zeros(len(rows), np.intp), np.searchsorted(rows, np.arange(len(body)))
    for position in positions:
        if not body.where(body.codes[rows, position], numbers.is_number).any():
            continue
        for values in _readings(body, position):
            totals, values[rows] = values[rows], 0
            sums = np.bincount(blocks, values, len(rows) + 1)
            sizes = np.bincount(blocks[values != 0], minlength=len(rows) + 1)
            for side in (np.s_[:-1], np.s_[1:]):
                with np.errstate(all="ignore"):
                    adds_up = np.isclose(sums[side], totals, _ROUNDING, 0) & (totals != 0)
                most = np.maximum(most, sizes[side] * adds_up)
    return most


def _readings(body: Grid, position: int) -> Iterator[NDArray[np.float64]]:
    """Yield a column's values under each decimal mark that fits, with 0 for other text."""
    codes, inverse = np.unique(body.codes[:, position], return_inverse=True)
    present = body.where(codes, numbers.is_number)
    texts, values = body.texts[codes[present]].tolist(), np.zeros(len(codes))
    for mark in numbers.fitting_marks(texts):
        values[present] = numbers.values_of(texts, mark)
        yield values[inverse]
