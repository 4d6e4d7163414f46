"""One column, as numbers, categories, times or decisions. Each distinct cell is parsed once."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import compress, filterfalse

import numpy as np
from numpy.typing import NDArray

from fedmeta.tables import cells, numbers
from fedmeta.tables.errors import TableError, listed, quoted
from fedmeta.tables.format import TableFormat
from fedmeta.tables.grid import Grid, Indices
from fedmeta.tables.header import is_value
from fedmeta.tables.marks import Cells, decimal_mark

_SAMPLE_ROWS = 1000
_DATED = re.compile(r"\d[-/. ,]+\w+[-/. ,]+\d|\d, \d{4}")


class Column:
    """A column of a `Table`, with its `name` and a mask of the rows that are `missing`."""

    def __init__(
        self,
        body: Grid,
        names: dict[int, str],
        position: int,
        format: TableFormat,
        note: Callable[[str], None],
    ) -> None:
        self.name, self.century = names[position], format.century
        self._body, self._names, self._format, self._note = body, names, format, note
        self._position, self._is_noted = position, False
        codes, inverse = np.unique(body.codes[:, position], return_inverse=True)
        absent = _missing_texts(body.texts[codes].tolist(), format.missing)
        present = ~body.where(codes, lambda text: text.lower() in absent)
        self._texts: list[str] = body.texts[codes[present]].tolist()
        self._typed = body.typed[codes[present]]
        # The value of a number that a workbook stored does not depend on the decimal mark.
        self._written = list(compress(self._texts, (~self._typed).tolist()))
        self._codes: Indices = np.where(present, np.cumsum(present) - 1, -1)[inverse]
        self.missing: NDArray[np.bool_] = self._codes < 0
        if cells.MERGED in self._texts:
            row = int((self._codes == self._texts.index(cells.MERGED)).argmax())
            raise TableError(
                f"The cell in {self.place(row)} is merged with the one above it, so it could share "
                "that value or have none. Unmerge the cells, and fill each one."
            )
        if broken := cells.ERRORS.intersection(self._texts):
            remedy = (
                "It is a formula with no stored value: open the workbook in a spreadsheet and save."
                if broken == {cells.UNCALCULATED}
                else "Mend the formula, or empty the cell."
            )
            raise TableError(f"{self._first(broken)} is a spreadsheet error. {remedy}")
        # Words such as NA that were kept as text, though they may mean missing.
        self._doubtful = (
            [] if format.missing is not None else [*filter(cells.is_missing, self._texts)]
        )

    def __len__(self) -> int:
        return len(self._codes)

    def place(self, index: int) -> str:
        """Return `row 5, column 'age'` for a message, with the row's number in the file."""
        return f"row {self._body.rows[index]}, column {quoted(self.name)}"

    @cached_property
    def is_numeric(self) -> bool:
        """Whether the column has values and all are numbers, even if their mark is unclear."""
        return bool(self._texts) and (bool(self._marks) or all(map(numbers.is_number, self._texts)))

    def numbers(self) -> NDArray[np.float64]:
        """Return the values, with NaN where one is missing. True is 1, and false 0."""
        if len(self._doubtful) == len(self._texts):
            return np.full(len(self), np.nan)
        words = (text.lower() in cells.TRUTHS or text in ("0", "1") for text in self._texts)
        if self._texts and not self.is_numeric and all(words):
            return self.decisions()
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
            self._require_letters()
            names, labels = self._texts, sorted(set(self._texts))
            if self._doubtful and not self._is_noted:
                self._is_noted = True
                self._note(f"{self._first(self._doubtful)} is read as text. {self._missing_hint()}")
        index = {label: code for code, label in enumerate(labels)}
        return labels, np.array([*map(index.__getitem__, names), -1], np.intp)[self._codes]

    def note_lookalikes(self, labels: Iterable[str]) -> None:
        """Point out two labels that are spelled almost alike. A stray one makes a tiny group."""
        seen: dict[str, str] = {}
        for label in labels:
            if (first := seen.setdefault(cells.folded(label).rstrip("."), label)) != label:
                self._note(
                    f"Column {quoted(self.name)} has both {quoted(first)} and {quoted(label)}, "
                    "which count as different values. If they are the same, spell them alike."
                )
                return

    def texts(self) -> tuple[list[str], Indices]:
        """Return the distinct cells as they are written, and each row's index among them.

        No cell depends on another, so `NA` is among them even in a column of numbers.
        """
        codes, inverse = np.unique(self._body.codes[:, self._position], return_inverse=True)
        self._require_letters()
        return self._body.texts[codes].tolist(), inverse

    def is_marker(self, text: str) -> bool:
        """Tell whether a text means missing, whatever else the column holds."""
        return text.lower() in _missing_texts([], self._format.missing)

    def surely_missing(self) -> NDArray[np.bool_]:
        """Return `missing`, but refuse a word such as `NA` that could be text or missing."""
        if self._doubtful:
            raise TableError(
                f"{self._first(self._doubtful)} could be text or a missing value. "
                f"{self._missing_hint()} If it is text, give --missing '?'."
            )
        return self.missing

    @cached_property
    def is_dated(self) -> bool:
        """Whether nearly all values are dates. Reading them then names any that is not."""
        sample = self._texts[:: len(self._texts) // _SAMPLE_ROWS + 1]
        if self.is_numeric or not any(map(_DATED.search, sample)):
            return False
        from fedmeta.tables.times import ORDERS, each_alone  # pandas is slow to import

        unread = np.all([np.isnat(each_alone(sample, order)) for order in ORDERS], axis=0)
        return bool(unread.mean() <= 0.1)

    def times(self, order: str | None, *, timed: bool = True) -> NDArray[np.datetime64]:
        """Return the dates and times to the minute, with NaT where one is missing."""
        from fedmeta.tables.times import minutes_of

        values = minutes_of(self._texts, order, self.century, self._first, self._note, timed)
        return np.append(values, np.datetime64("NaT", "m"))[self._codes]

    def each_time(self, order: str | None, *, strict: bool) -> NDArray[np.datetime64]:
        """Read each cell with no regard to the others. Unless `strict`, other text is NaT."""
        from fedmeta.tables.times import checked_alone

        values = checked_alone(self._texts, order, self.century, self._first, self._note, strict)
        return np.append(values, np.datetime64("NaT", "m"))[self._codes]

    def decisions(self, positive: str | None = None) -> NDArray[np.float64]:
        """Return 1 for yes (or `positive`, in any case), 0 for the rest, and NaN where missing."""
        self.surely_missing()
        self._require_letters()
        keys = [outcome(text) for text in self._texts]
        dashes = set(self._texts) & set(cells.MINUS_SIGNS)
        # Beside words, a dash often means "unknown".
        if positive is None and dashes and True in keys and "+" not in self._texts:
            raise TableError(
                f"{self._first(dashes)} could mean no or unknown. Write no, or empty the cell."
            )
        if positive is not None and positive.strip() not in ("+", *cells.MINUS_SIGNS):
            keys = ["-" if t in dashes else k for t, k in zip(self._texts, keys, strict=True)]
        if positive is not None:
            self._check_positive(keys, positive)
        elif odd := [t for t, k in zip(self._texts, keys, strict=True) if isinstance(k, str)]:
            raise TableError(
                f"{self._first(odd)} is not yes/no, true/false, +/- or 1/0. "
                "Correct it, or name the value that means yes with --positive."
            )
        wanted = True if positive is None else outcome(positive)
        return np.array([*(key == wanted for key in keys), np.nan], np.float64)[self._codes]

    def _check_positive(self, keys: list[bool | str], positive: str) -> None:
        wanted = outcome(positive)
        if wanted not in keys and not all(isinstance(key, bool) for key in (wanted, *keys)):
            raise TableError(
                f"Column {quoted(self.name)} never has {quoted(positive)}. "
                f"Give --positive one of {listed(sorted(set(self._texts)))}."
            )
        others = {key: text for text, key in zip(self._texts, keys, strict=True) if key != wanted}
        if len(others) > 1:
            self._note(
                f"In column {quoted(self.name)}, {quoted(positive)} is set against all of the "
                f"rest: {listed(sorted(others.values()))}."
            )

    def _missing_hint(self) -> str:
        return f"If it means missing, give --missing {quoted(','.join(self._doubtful))}."

    def _require_letters(self) -> None:
        """Refuse letters that rest on a guess of the encoding, which one row could change."""
        if self._body.code_page and (guessed := list(filterfalse(str.isascii, self._texts))):
            raise TableError(
                f"{self._first(guessed)} has letters that depend on the file's encoding. Give "
                f"--encoding {self._body.code_page} if they are right, or else the right one."
            )

    def _first(self, texts: Iterable[str]) -> str:
        """Return the start of a message about the first cell that holds one of `texts`."""
        chosen = set(texts)
        index = int(np.array([*(t in chosen for t in self._texts), False])[self._codes].argmax())
        return f"In {self.place(index)}, {quoted(self._texts[self._codes[index]])}"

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
            not_zero = compress(self._written, values[~self._typed].tolist())
            if unlike := [text for text in not_zero if units[0] not in text]:
                raise TableError(
                    f"{self._first(unlike)} lacks the {units[0]} that other cells have. "
                    "Write the whole column in one unit."
                )
        return values

    def _mark(self) -> str:
        """Choose the decimal mark by the option, the column, and then the rest of the table."""
        decimal = self._format.decimal
        if not self._marks or (decimal and decimal not in self._marks):
            raise self._not_numbers(decimal)
        if decimal:
            return decimal
        # A grid of this column alone is quick to filter.
        alone = replace(self._body, codes=self._body.codes[:, [self._position]])
        others = [
            Cells(name, self._body, position)
            for position, name in self._names.items()
            if position != self._position
        ]
        own = Cells(self.name, alone[~self.missing], 0)
        return decimal_mark(own, self._marks, others, self._format, self._note)

    def _not_numbers(self, decimal: str | None) -> TableError:
        if words := list(filterfalse(numbers.is_number, self._written)):
            return TableError(
                f"{self._first(set(words) - set(self._doubtful))} is not a number. Correct it, "
                "empty the cell, or list it in --missing."
            )
        misfits = {m: [t for t in self._written if not numbers.fits(t, m)] for m in numbers.MARKS}
        mark = decimal or min(misfits, key=lambda mark: len(misfits[mark]))
        return TableError(
            f"{self._first(misfits[mark])} does not fit the decimal mark {quoted(mark)} that "
            f"{'--decimal gives' if decimal else 'other cells have'}. "
            "Write the whole column with one decimal mark."
        )


def _missing_texts(texts: list[str], listed: Sequence[str] | None) -> frozenset[str]:
    """Return what means missing in a column with these distinct cells, in lower case."""
    if listed is not None:
        return cells.BLANKS | {cells.tidy(each).strip().lower() for each in listed}
    sample = list(filterfalse(cells.is_missing, texts[:: len(texts) // _SAMPLE_ROWS + 1]))
    values = sum(is_value(text) or bool(_DATED.search(text)) for text in sample)
    return cells.BLANKS | cells.MISSING_WORDS if 2 * values > len(sample) else cells.BLANKS


def _label(text: str, value: float) -> str:
    # A spreadsheet also shows 15 digits, which hides a formula's rounding error.
    return text if text.isdigit() else f"{value + 0.0:.15g}"


def outcome(text: str) -> bool | str:
    """Return the decision that a cell holds, or else a key that is equal for equal values."""
    key = cells.folded(text)
    if marks := numbers.fitting_marks([key]):
        key = f"{numbers.values_of([key], marks[0])[0] + 0.0:.17g}"
    return cells.DECISIONS.get(key, key)
