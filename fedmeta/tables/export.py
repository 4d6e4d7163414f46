"""CSV that is safe to open in a spreadsheet."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Sequence

_FORMULA = re.compile(r" *[-+=@\t\r].*", re.DOTALL)
_HARMLESS = re.compile(r"[-+=@]|-[0-9]+")  # a lone symbol or a number is a likely label


def as_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    """Write UTF-8 CSV. Numbers are written as they are, and None as an empty cell."""
    text = io.StringIO()
    writer = csv.writer(text)
    for row in (header, *rows):
        writer.writerow([_as_text(cell) if isinstance(cell, str) else cell for cell in row])
    return text.getvalue().encode(errors="surrogateescape")


def for_excel(table: bytes) -> bytes:
    """Add the byte-order mark that Excel needs for accents. ASCII is left without it."""
    return table if table.isascii() else codecs.BOM_UTF8 + table


def _as_text(cell: str) -> str:
    """Keep a spreadsheet from running a name as a formula."""
    return f"'{cell}" if _FORMULA.fullmatch(cell) and not _HARMLESS.fullmatch(cell) else cell
