"""Rows that sum up the others, and would count twice if they were read as data."""

import re
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from fedmeta.tables import numbers
from fedmeta.tables.errors import TableError
from fedmeta.tables.grid import Grid, Indices, Mask

_SUMMARY = re.compile(
    r"(?i)((grand |sub-?)?totals?|sum|summe|gesamt|totaal|totale|average|mean)( ?\(.*\))?:?"
)
# A text that only starts like a total is weaker evidence, as in `Total knee replacement`.
_PREFIX = re.compile(r"(?i)(grand |sub-?)?(total(?!ly)|totaal)|gesamt")
_ROUNDING = 1e-3  # a spreadsheet adds the values, but saves them as they are shown
_BEYOND_CHANCE = 8  # fewer numbers may add up to the last by chance, as in 1, 2, 3


def without_totals(body: Grid, notes: list[str]) -> Grid:
    """Drop a first or last row of labelled totals, and refuse or note any other likely summary."""
    labelled = _labelled(body)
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
    if len(refused := body[suspect]):
        raise TableError(
            f"Row {refused.rows[0]} looks like a summary, not data: {refused.show(0)}. "
            "Delete it. If it is data, move it up and put ? in its empty cells."
        )
    if labelled.any():
        notes.append(body[labelled].note("Read as data, though labelled as a summary"))
    return body


def _first_cells(body: Grid) -> NDArray[np.int32]:
    return np.asarray(body.codes[np.arange(len(body)), (body.codes != 0).argmax(axis=1)])


def _labelled(body: Grid) -> Mask:
    """Find the rows whose first filled cell is a word such as `Total`."""
    return body.where(_first_cells(body), lambda t: bool(_PREFIX.match(t) or _SUMMARY.fullmatch(t)))


def _has_gaps(body: Grid, labelled: Mask) -> Mask:
    """Find the rows with an empty cell in a column that every row without a label fills."""
    return np.asarray(((body.codes == 0) & body.codes[~labelled].all(axis=0)).any(axis=1))


def _categories(body: Grid, labelled: Mask) -> Mask:
    """Find the rows whose label, such as `average`, recurs in full rows that are not sums."""
    rows, found = np.flatnonzero(labelled), np.zeros(len(body), bool)
    _, label, counts = np.unique(_first_cells(body[rows]), return_inverse=True, return_counts=True)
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
    codes = _first_cells(body)
    return np.asarray(labelled & (_has_gaps(body, labelled) | (np.bincount(codes)[codes] > 1)))


def _last_row_addends(body: Grid) -> int:
    """Return the most addends of a number in the last row, or 0 unless each of them is a sum."""
    most = 0
    for position, cell in enumerate(body.row(-1)):
        sample = next(_readings(body[-200:], position), [0]) if numbers.is_number(cell) else [0]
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
