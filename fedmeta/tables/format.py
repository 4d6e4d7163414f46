"""The options that describe a table's file, and their checks."""

from collections.abc import Sequence
from dataclasses import dataclass

from fedmeta.tables.cells import tidy
from fedmeta.tables.errors import TableError, quoted

_NAMED = {"comma": ",", "semicolon": ";", "tab": "\t", "pipe": "|", "space": " ", "point": "."}


@dataclass(frozen=True, kw_only=True)
class TableFormat:
    """How to read a file. An option that is None is detected.

    Attributes:
        columns: The names of the columns, for a table without a header.
        sheet: A workbook's sheet, by name or by position from 1.
        delimiter: One character, or `comma`, `semicolon`, `tab`, `pipe` or `space`.
        decimal: The decimal mark: `.` or `point`, `,` or `comma`.
        encoding: The name of a Python codec.
        missing: The texts that mean a missing value, in place of words such as `NA`.
        century: The first of the hundred years in which a year of two digits lies.
        strict: Refuse a file in which one row could change how the others are read.
    """

    columns: Sequence[str] | None = None
    sheet: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    missing: Sequence[str] | None = None
    century: int | None = None
    strict: bool = False

    def __post_init__(self) -> None:
        for field in ("delimiter", "decimal"):
            if mark := getattr(self, field):
                object.__setattr__(self, field, _NAMED.get(mark.lower(), mark.replace("\\t", "\t")))
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise TableError(
                f"--delimiter cannot be {quoted(self.delimiter)}. "
                "Give one character, or comma, semicolon, tab, pipe or space."
            )
        if self.decimal is not None and self.decimal not in (".", ","):
            raise TableError(f"--decimal cannot be {quoted(self.decimal)}. Give point or comma.")
        try:
            "a".encode("ascii" if self.encoding is None else self.encoding)
        except (LookupError, ValueError):
            raise TableError(
                f"--encoding cannot be {quoted(str(self.encoding))}. "
                "Give a name such as utf-8, utf-16 or cp1252."
            ) from None
        if self.century is not None and not 1700 <= self.century <= 2100:
            raise TableError(
                f"--century cannot be {self.century}. Give the first year that two digits can "
                "mean, from 1700 to 2100: 1900 for 1900 to 1999, or 1930 for 1930 to 2029."
            )
        if self.columns is not None:
            object.__setattr__(self, "columns", _checked_names(self.columns))


def _checked_names(columns: Sequence[str]) -> tuple[str, ...]:
    names = tuple(tidy(name).strip() for name in columns)
    if not names or not all(names):
        raise TableError("--columns has an empty name. Name every column, as in age,sex,income.")
    for position, name in enumerate(names):
        if name in names[:position]:
            raise TableError(f"--columns has {quoted(name)} twice. Give each column its own name.")
    return names
