"""Decode delimited text, read it with the csv module, and refuse quotes that would swallow rows."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import replace

import chardet

from fedmeta.core.errors import printable
from fedmeta.tables import limits
from fedmeta.tables.cells import tidy
from fedmeta.tables.delimiter import detect_delimiter
from fedmeta.tables.errors import SAVE_AS, TableError, quoted
from fedmeta.tables.format import TableFormat
from fedmeta.tables.grid import Grid, gather

# cp950 and cp1257 are left out because Western text is too often taken for them.
_CODE_PAGES = [f"cp{page}" for page in (*range(1250, 1257), 932, 949)] + ["gb18030"]
_WIDE = [f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be")]
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", *_WIDE, *_CODE_PAGES]
# A table's numbers would outweigh its few letters. Cutting fours keeps UTF-16 and UTF-32 aligned.
_NUMBERS = re.compile(rb"[0-9][0-9.,;\s]{3}(?:[0-9.,;\s]{4}){,999}")
_DECLARATION = re.compile(r'"?sep=(.)"?[,;\t ]*$', re.IGNORECASE | re.MULTILINE)
_MARKUP = re.compile(r'\s*(<(\?xml|!doctype|html|table)\b|(\[\s*)?\{\s*"|\{\\rtf)', re.IGNORECASE)


def read_delimited(content: bytes, format: TableFormat, notes: list[str]) -> tuple[Grid, str]:
    """Return the rows and their delimiter."""
    content = content.removesuffix(b"\x1a")  # the end-of-file mark of DOS
    encoding, code_page = format.encoding or _guess_encoding(content), None
    text, delimiter = tidy(_decode(content, encoding)), format.delimiter
    if format.encoding is None and encoding in _CODE_PAGES:
        notes.append(f"Read the text as {encoding}. If letters look wrong, give --encoding.")
        if format.strict:
            _refuse_utf8_lines(content)
            # One row can sway the guess. It is harmless if it agrees with one fixed code page.
            if content.decode(encoding) != content.decode("cp1252", "replace"):
                code_page = encoding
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
    delimiter = delimiter or detect_delimiter(text, format)
    limits.check(text.count(delimiter), limits.CELLS, "cells")
    if delimiter != " " and '" ' in text:  # strict parsing allows no space after a closing quote
        text = re.sub(rf'" +(?={re.escape(delimiter)}|$)', '"', text, flags=re.MULTILINE)
    return replace(gather(_rows(text, delimiter, format)), code_page=code_page), delimiter


def _guess_encoding(content: bytes) -> str:
    words = _NUMBERS.sub(b"", content, count=100_000)
    found = chardet.detect(
        words, max_bytes=limits.BYTES, include_encodings=_ENCODINGS, compat_names=False
    )
    if (encoding := found["encoding"]) is None:
        raise TableError(
            f"The file is not text: its type is {found['mime_type']}. An xls workbook, or one "
            f"with a password, is not read. {SAVE_AS} If it is text, give --encoding."
        )
    return encoding


def _refuse_utf8_lines(content: bytes) -> None:
    """Refuse to let one line that is not UTF-8 change the letters of lines that are."""
    lines = {n: line for n, line in enumerate(content.splitlines(), 1) if not line.isascii()}
    valid = {n for n, line in lines.items() if line.decode(errors="ignore").encode() == line}
    if valid:
        odd = min(lines.keys() - valid, default=None)
        raise TableError(
            f"Line {min(valid)} can be read as UTF-8, but "
            f"{'the file looks like other text' if odd is None else f'line {odd} cannot'}. "
            "Save the whole file in one encoding, or give --encoding."
        )


def _decode(content: bytes, encoding: str) -> str:
    """Return the text with Unix line ends."""
    try:
        return io.TextIOWrapper(io.BytesIO(content), encoding).read()
    except UnicodeError as error:
        line = len((content[: getattr(error, "start", 0)] + b".").splitlines())
        raise TableError(
            f"Line {line} is not {printable(encoding)} text. Name the right --encoding."
        ) from None


def _rows(text: str, delimiter: str, format: TableFormat) -> Iterator[list[str]]:
    lines = io.TextIOWrapper(io.BytesIO(text.encode(errors="replace")), "utf-8")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    done = extra_lines = above = 0
    try:
        for row in reader:
            done += 1
            if reader.line_num > done + extra_lines:
                extra_lines = reader.line_num - done
                is_header = not above and format.columns is None
                width = (
                    min(above or len(row), len(row)) if format.strict and not is_header else None
                )
                _refuse_swallowed_rows(row, done, delimiter, width)
            above = len(row) or above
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


def _refuse_swallowed_rows(row: list[str], number: int, delimiter: str, width: int | None) -> None:
    """Refuse a cell that holds whole rows, as happens between two stray quotes.

    Given the `width` of a row, it is enough that the cell's last line could start one.
    """
    for position, cell in enumerate(row):
        first, *later = (line.count(delimiter) for line in cell.split("\n"))
        if not later:
            continue
        ends_in_a_row = width is not None and later[-1] + len(row) - position >= width
        if ends_in_a_row or (position + first + 1, later[-1]) == (len(row), position):
            raise TableError(
                f"Row {number}, column {position + 1} opens a quote that takes in the rows after "
                f"it: {quoted(cell)}. Close or remove the quote. "
                "If the cell really has several lines, save the table as xlsx."
            )
