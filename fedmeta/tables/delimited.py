"""Decode delimited text, read it with the csv module, and refuse quotes that would swallow rows.

`csv.Sniffer` is not used for the delimiter, because title rows and decimal commas defeat it.
"""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby, islice

import chardet

from fedmeta.errors import printable
from fedmeta.tables import limits, numbers
from fedmeta.tables.cells import is_missing, tidy
from fedmeta.tables.errors import SAVE_AS, TableError, quoted
from fedmeta.tables.format import TableFormat
from fedmeta.tables.grid import Grid, gather

# cp950 and cp1257 are left out because Western text is too often taken for them.
_CODE_PAGES = [f"cp{page}" for page in (*range(1250, 1257), 932, 949)] + ["gb18030"]
_WIDE = [f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be")]
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", *_WIDE, *_CODE_PAGES]
# A table's numbers would outweigh its few letters. Cutting fours keeps UTF-16 and UTF-32 aligned.
_NUMBERS = re.compile(rb"[0-9][0-9.,;\s]{3}(?:[0-9.,;\s]{4}){,999}")
# In a tie the comma loses, since it also stands within numbers and sentences.
_DELIMITERS = "\t;|,"
_NONE = "\0"  # the delimiter for a table of one column, since no text has it
_DECLARATION = re.compile(r'"?sep=(.)"?[,;\t ]*$', re.IGNORECASE | re.MULTILINE)
_MARKUP = re.compile(r'\s*(<(\?xml|!doctype|html|table)\b|(\[\s*)?\{\s*"|\{\\rtf)', re.IGNORECASE)
_SAMPLE_ROWS = 200
_SAMPLE_CHARACTERS = 2**20


def read_delimited(content: bytes, format: TableFormat, notes: list[str]) -> tuple[Grid, str]:
    """Return the rows and their delimiter."""
    text, delimiter = tidy(_decode(content, format.encoding, notes)), format.delimiter
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise TableError(
            f"Line {line} has a NUL character, so the file is damaged or not text. {SAVE_AS} "
            "Or name the right --encoding."
        )
    if _MARKUP.match(text):
        raise TableError(f"The file is JSON, HTML, XML or RTF. {SAVE_AS}")
    if declared := _DECLARATION.match(text):
        delimiter, text = delimiter or declared[1], text[declared.end() :]
    delimiter = delimiter or _detect(text[:_SAMPLE_CHARACTERS], format)
    limits.check(text.count(delimiter), limits.CELLS, "cells")
    if delimiter != " " and '" ' in text:  # strict parsing allows no space after a closing quote
        text = re.sub(rf'" +(?={re.escape(delimiter)}|$)', '"', text, flags=re.MULTILINE)
    return gather(_rows(text, delimiter)), delimiter


def _decode(content: bytes, encoding: str | None, notes: list[str]) -> str:
    """Return the text with Unix line ends. A code page that had to be guessed gets a note."""
    content = content.removesuffix(b"\x1a")  # the end-of-file mark of DOS
    if encoding is None:
        words = _NUMBERS.sub(b"", content, count=100_000)
        found = chardet.detect(
            words, max_bytes=limits.BYTES, include_encodings=_ENCODINGS, compat_names=False
        )
        if (encoding := found["encoding"]) is None:
            raise TableError(
                f"The file is not text: its type is {found['mime_type']}. An xls workbook, or one "
                f"with a password, is not read. {SAVE_AS} If it is text, give --encoding."
            )
        if encoding in _CODE_PAGES:
            notes.append(f"Read the text as {encoding}. If letters look wrong, give --encoding.")
    try:
        return io.TextIOWrapper(io.BytesIO(content), encoding).read()
    except UnicodeError as error:
        line = len((content[: getattr(error, "start", 0)] + b".").splitlines())
        raise TableError(
            f"Line {line} is not {printable(encoding)} text. Name the right --encoding."
        ) from None


def _rows(text: str, delimiter: str) -> Iterator[list[str]]:
    lines = io.TextIOWrapper(io.BytesIO(text.encode(errors="replace")), "utf-8")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    done = extra_lines = 0
    try:
        for row in reader:
            done += 1
            if reader.line_num > done + extra_lines:
                extra_lines = reader.line_num - done
                _refuse_swallowed_rows(row, done, delimiter)
            yield row
    except csv.Error as error:
        if "limit" in str(error):
            raise TableError(
                f"Row {done + 1} has a quote that is never closed, or a cell past the limit of "
                f"{limits.CELL_LENGTH:,} characters. Close the quote, or shorten the cell."
            ) from None
        raise TableError(
            f"Row {done + 1} has a quote that is not closed at the end of its cell. "
            'Close it, and write a quote within a quoted cell as "".'
        ) from None


def _detect(sample: str, format: TableFormat) -> str:
    """Choose the delimiter that gives the longest run of rows with equally many cells."""
    widths = {each: _widths(sample, each) for each in _DELIMITERS}

    def score(delimiter: str) -> tuple[int, bool]:
        runs = [(len(list(run)), width) for width, run in groupby(widths[delimiter]) if width > 1]
        length, width = max(runs, default=(0, 0))
        return length, width == len(format.columns or ())

    best = max(_DELIMITERS, key=score)
    if not any(width > 1 for width in widths[best]):
        # An empty sheet may be saved as nothing but delimiters.
        return next((each for each in _DELIMITERS if not widths[each]), _NONE)
    is_rare = widths[best][-1] == 1 and widths[best].count(1) > 0.75 * len(widths[best])
    if is_rare or (best == "," and _is_one_column_of_numbers(sample, format)):
        return _NONE
    return best


def _widths(sample: str, delimiter: str) -> list[int]:
    reader = csv.reader(io.StringIO(sample), delimiter=delimiter, skipinitialspace=True)
    widths = []
    with suppress(csv.Error):  # the full reading reports this error, with its row
        for row in islice((row for row in reader if "".join(row).strip()), _SAMPLE_ROWS):
            widths.append(len(row))
    return widths


def _is_one_column_of_numbers(sample: str, format: TableFormat) -> bool:
    first, *rest = (line.strip() for line in sample.strip().split("\n")[:_SAMPLE_ROWS])
    if len(format.columns or ()) > 1 or not rest:
        return False
    if not all(is_missing(line) or numbers.is_number(line) for line in rest):
        return False
    if _widths(first, ",") == [1] or format.decimal == ",":
        return True
    # A comma with a space in the header alone may belong to a name, as in `Weight, kg`.
    if ", " in first and format.decimal is None and _widths(first, ",") == [2]:
        raise TableError(
            f"{quoted(first)} could head one column of numbers with decimal commas, or two "
            "columns. Give --decimal comma for one, or --delimiter comma for two."
        )
    return False


def _refuse_swallowed_rows(row: list[str], number: int, delimiter: str) -> None:
    """Refuse a cell that holds whole rows, as happens between two stray quotes."""
    for position, cell in enumerate(row):
        counts = [line.count(delimiter) for line in cell.split("\n")]
        if len(counts) > 1 and (position + counts[0] + 1, counts[-1]) == (len(row), position):
            raise TableError(
                f"Row {number}, column {position + 1} opens a quote that takes in the rows after "
                f"it: {quoted(cell)}. Close or remove the quote. "
                "If the cell really has several lines, save the table as xlsx."
            )
