"""One column, as numbers, categories, times or decisions. Each distinct cell is parsed once."""

import re
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from fedmeta.tables import cells, numbers
from fedmeta.tables.errors import TableError, listed, quoted
from fedmeta.tables.grid import Grid, Indices

_WHOLE = re.compile(r"[0-9]+")


class Column:
    """A column of a `Table`.

    Attributes:
        name: The name in the header.
        missing: Which rows have no value. Shape (rows,).
    """

    def __init__(
        self,
        name: str,
        body: Grid,
        position: int,
        decimal: str | None,
        usual_decimal: Callable[[str, str, bool], str | None],
    ) -> None:
        self.name, self._rows = name, body.rows
        self._decimal, self._usual_decimal = decimal, usual_decimal
        codes, inverse = np.unique(body.codes[:, position], return_inverse=True)
        present = ~np.fromiter(map(cells.is_missing, body.texts[codes]), bool, len(codes))
        self._texts: list[str] = body.texts[codes[present]].tolist()
        self._typed = body.typed[codes[present]]
        self._codes: Indices = np.where(present, np.cumsum(present) - 1, -1)[inverse]
        self.missing: NDArray[np.bool_] = self._codes < 0
        if broken := cells.ERRORS.intersection(self._texts):
            remedy = (
                "It is a formula with no stored value: open the workbook in a spreadsheet and save."
                if broken == {cells.UNCALCULATED}
                else "Mend the formula, or empty the cell."
            )
            raise TableError(f"{self._first(broken)} is a spreadsheet error. {remedy}")

    def __len__(self) -> int:
        return len(self._codes)

    def place(self, index: int) -> str:
        """Name a cell for a message, by the row's number in the file."""
        return f"row {self._rows[index]}, column {quoted(self.name)}"

    @cached_property
    def is_numeric(self) -> bool:
        """Whether there are values, and each is a number. `numbers` may still find them unclear."""
        return bool(self._texts) and (bool(self._marks) or all(map(numbers.is_number, self._texts)))

    def numbers(self) -> NDArray[np.float64]:
        """Return the values, with NaN where one is missing."""
        return np.append(self._values, np.nan)[self._codes]

    def categories(self) -> tuple[list[str], Indices]:
        """Return the sorted labels, and each row's index among them, or -1 where it has none.

        In a column of numbers, 1.50 and 1,5 are both the label `1.5`, and labels sort by value.
        Digits alone stay as they are, since they may be a code such as 007.
        """
        if self.is_numeric:
            values = self._values.tolist()
            names = list(map(_label, self._texts, values))
            order = dict(zip(names, values, strict=True))
            labels = sorted(order, key=lambda name: (order[name], name))
        else:
            names, labels = self._texts, sorted(set(self._texts))
        index = {label: code for code, label in enumerate(labels)}
        return labels, np.array([*map(index.__getitem__, names), -1], np.intp)[self._codes]

    def times(self, order: str | None, note: Callable[[str], None]) -> NDArray[np.datetime64]:
        """Return the dates and times to the minute, with NaT where one is missing."""
        from fedmeta.tables.times import minutes_of  # pandas is slow to import

        values = minutes_of(self._texts, order, self._first, note)
        return np.append(values, np.datetime64("NaT", "m"))[self._codes]

    def decisions(self, positive: str | None = None) -> NDArray[np.float64]:
        """Return 1 for yes and 0 for no, with NaN where the value is missing.

        Args:
            positive: The value that means yes, of at most two. Case is ignored.
        """
        keys = [_outcome(text) for text in self._texts]
        if True in keys and "+" not in self._texts:  # beside words, a dash often means "unknown"
            dashes = set(self._texts) & set(cells.MINUS_SIGNS)
            if dashes and positive is None:
                raise TableError(
                    f"{self._first(dashes)} could mean no or unknown. Write no, or empty the cell."
                )
            keys = ["-" if t in dashes else k for t, k in zip(self._texts, keys, strict=True)]
        wanted = True if positive is None else _outcome(positive)
        if positive is None:
            if odd := [t for t, k in zip(self._texts, keys, strict=True) if isinstance(k, str)]:
                raise TableError(
                    f"{self._first(odd)} is not yes/no, true/false, +/- or 1/0. "
                    "Correct it, or name the value that means yes with --positive."
                )
        else:
            self._check_two_outcomes(keys, positive)
        return np.array([*(key == wanted for key in keys), np.nan], np.float64)[self._codes]

    def _check_two_outcomes(self, keys: list[bool | str], positive: str) -> None:
        wanted = _outcome(positive)
        if wanted not in keys and not all(isinstance(key, bool) for key in (wanted, *keys)):
            raise TableError(
                f"Column {quoted(self.name)} never has {quoted(positive)}. "
                f"Give --positive one of {listed(sorted(set(self._texts)))}."
            )
        others = [code for code, key in enumerate(keys) if key != wanted]
        if len({keys[code] for code in others}) > 1:
            usual = max(others, key=np.bincount(self._codes[~self.missing]).__getitem__)
            odd = [self._texts[code] for code in others if keys[code] != keys[usual]]
            raise TableError(
                f"{self._first(odd)} is a third value, beside {quoted(positive)} and "
                f"{quoted(self._texts[usual])}. Make it one of these, or empty the cell."
            )

    def _first(self, texts: Iterable[str]) -> str:
        """Start a message with the first cell that holds one of `texts`."""
        chosen = set(texts)
        index = int(np.array([*(t in chosen for t in self._texts), False])[self._codes].argmax())
        return f"In {self.place(index)}, {quoted(self._texts[self._codes[index]])}"

    @cached_property
    def _written(self) -> list[str]:
        """The cells whose value depends on the decimal mark, as a workbook's numbers do not."""
        return list(compress(self._texts, (~self._typed).tolist()))

    @cached_property
    def _marks(self) -> str:
        return numbers.fitting_marks(self._written)

    @cached_property
    def _values(self) -> NDArray[np.float64]:
        values = np.empty(len(self._texts))
        values[~self._typed] = numbers.values_of(self._written, self._mark())
        values[self._typed] = [float(self._texts[code]) for code in np.flatnonzero(self._typed)]
        if huge := [self._texts[code] for code in np.flatnonzero(~np.isfinite(values))]:
            raise TableError(f"{self._first(huge)} is too large a number. Correct it.")
        if units := numbers.units_in(self._written):
            unlike = [
                text
                for text, value in zip(self._written, values[~self._typed], strict=True)
                if value and numbers.unit_of(text) != units[0]
            ]
            if unlike:
                raise TableError(
                    f"{self._first(unlike)} lacks the {units[0]} that other cells have. "
                    "Write the whole column in one unit."
                )
        return values

    def _mark(self) -> str:
        """Choose the decimal mark by the option, the column, and then the rest of the table."""
        if not self._marks or (self._decimal and self._decimal not in self._marks):
            raise self._not_numbers()
        if self._decimal or len(self._marks) == 1:
            return self._decimal or self._marks
        unclear = [text for text in self._written if "." in text or "," in text]
        if not unclear:
            return "."
        mark = self._usual_decimal(self.name, unclear[0], any("," in text for text in unclear))
        if mark is None:
            raise TableError(
                f"{self._first(unclear)} could have a decimal mark or a thousands separator. "
                "Give --decimal point or --decimal comma."
            )
        return mark

    def _not_numbers(self) -> TableError:
        if words := [text for text in self._written if not numbers.is_number(text)]:
            return TableError(
                f"{self._first(words)} is not a number. Correct it, or empty the cell."
            )
        misfits = {
            mark: [text for text in self._written if not numbers.fits(text, mark)]
            for mark in self._decimal or numbers.MARKS
        }
        mark = min(misfits, key=lambda mark: len(misfits[mark]))
        source = "--decimal gives" if self._decimal else "other cells have"
        return TableError(
            f"{self._first(misfits[mark])} does not fit the decimal mark {quoted(mark)} that "
            f"{source}. Write the whole column with one decimal mark."
        )


def _label(text: str, value: float) -> str:
    # A spreadsheet also shows 15 digits, which hides a formula's rounding error.
    return text if _WHOLE.fullmatch(text) else f"{value + 0.0:.15g}"


def _outcome(text: str) -> bool | str:
    key = cells.folded(text)
    if marks := numbers.fitting_marks([key]):
        key = f"{numbers.values_of([key], marks[0])[0] + 0.0:.17g}"
    return cells.DECISIONS.get(key, key)
