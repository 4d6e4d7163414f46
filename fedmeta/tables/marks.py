"""Choose a column's decimal mark, which decides whether `1.234` is near one or near a thousand."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import filterfalse

import numpy as np

from fedmeta.tables import numbers
from fedmeta.tables.cells import is_missing
from fedmeta.tables.errors import TableError, quoted
from fedmeta.tables.format import TableFormat
from fedmeta.tables.grid import Grid

_SAMPLE_ROWS = 1000  # of the other columns
_OTHER = {".": ",", ",": "."}
_UNUSUAL = {(",", ","), (";", ".")}  # a delimiter, and the decimal mark that rarely goes with it
_REMEDY = "Give --decimal point or --decimal comma."


@dataclass(frozen=True, eq=False)
class Cells:
    """Some rows of one column."""

    name: str
    rows: Grid
    position: int

    def __len__(self) -> int:
        return len(self.rows)

    def such_that(self, test: Callable[[str], bool]) -> "Cells":
        """Keep the cells that were written as text and pass the test."""
        codes = self.rows.codes[:, self.position]
        kept = self.rows.where(codes, test) & ~self.rows.typed[codes]
        return Cells(self.name, self.rows[kept], self.position)

    def showing(self, mark: str) -> "Cells":
        """Keep the numbers that can have no other decimal mark, such as `1,5`."""
        return self.such_that(lambda text: numbers.fitting_marks([text]) == mark)

    def fitting_marks(self) -> str:
        codes = np.unique(self.rows.codes[:, self.position])
        written = self.rows.texts[codes[~self.rows.typed[codes]]]
        return numbers.fitting_marks(list(filterfalse(is_missing, written)))

    def text(self) -> str:
        return self.rows.row(0)[self.position]

    def first(self) -> str:
        return f"row {self.rows.rows[0]}, column {quoted(self.name)}, {quoted(self.text())}"


def decimal_mark(
    column: Cells, marks: str, others: list[Cells], format: TableFormat, note: Callable[[str], None]
) -> str:
    """Choose among the `marks` that fit the column: by its own cells, or else by other columns."""
    unclear = column.such_that(_is_unclear)
    if not unclear:
        return marks[0]
    others = [Cells(each.name, each.rows[:_SAMPLE_ROWS], each.position) for each in others]
    mark, source = (marks, column) if len(marks) == 1 else _borrowed(unclear, others, format)
    evidence, rival = source.showing(mark), _OTHER[mark]
    value = numbers.values_of([unclear.text()], mark)[0]

    # A strict reading asks for two rows, so that a table with one row changed still has one.
    least = 2 if format.strict else 1
    if thousands := unclear.such_that(lambda text: rival in text):
        shows_thousands = len(evidence.such_that(lambda text: rival in text)) >= least
        # Otherwise a few stray cells could multiply all of the others by a thousand.
        is_common = len(evidence) >= max(least, min(len(thousands), _SAMPLE_ROWS) / 10)
        if not (shows_thousands or is_common):
            raise _swayed(evidence, thousands, mark)
    is_settled = source is column and len(evidence) >= least
    if format.strict and not is_settled and (format.delimiter, rival) not in _UNUSUAL:
        for other in others:
            if against := other.showing(rival):
                raise _swayed(against, unclear, rival)
    if source in others:
        note(
            f"Read {quoted(unclear.text())} in column {quoted(column.name)} as {value:.15g}, by "
            f"the decimal mark of column {quoted(source.name)}. If that is wrong, give --decimal."
        )
    return mark


def _is_unclear(text: str) -> bool:
    return ("." in text or "," in text) and numbers.fits(text, ",") and numbers.fits(text, ".")


def _borrowed(unclear: Cells, others: list[Cells], format: TableFormat) -> tuple[str, Cells]:
    """Return the mark that the other columns agree on, and a column that shows it."""
    shown = {marks: each for each in reversed(others) if len(marks := each.fitting_marks()) == 1}
    if not shown and format.delimiter == "," and not unclear.such_that(lambda text: "," in text):
        return ".", unclear
    # A mark that is unusual for the delimiter may come from a list (1,2) or a time (8.30).
    if len(shown) != 1 or (format.delimiter, *shown) in _UNUSUAL:
        raise TableError(
            f"In {unclear.first()} could have a decimal mark or a thousands separator. {_REMEDY}"
        )
    return shown.popitem()


def _swayed(evidence: Cells, unclear: Cells, mark: str) -> TableError:
    value = numbers.values_of([unclear.text()], mark)[0]
    return TableError(
        f"In {evidence.first()} suggests that {quoted(unclear.text())} in column "
        f"{quoted(unclear.name)} means {value:.15g}, but too few cells show that. {_REMEDY}"
    )
