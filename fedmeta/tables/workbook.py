"""Read a sheet of an xlsx workbook, with the text that its CSV export would have."""

import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from itertools import islice
from typing import Any

import openpyxl
from openpyxl.utils import column_index_from_string

from fedmeta.core.errors import printable
from fedmeta.tables import limits
from fedmeta.tables.cells import MERGED, UNCALCULATED, folded, tidy
from fedmeta.tables.errors import SAVE_AS, TableError, listed, quoted
from fedmeta.tables.grid import Cell, Grid, gather

_MERGED_RANGE = re.compile(rb'mergeCell ref="([A-Z]+)([0-9]+):[A-Z]+([0-9]+)"')


def read_workbook(content: bytes, sheet: str | None, notes: list[str]) -> Grid:
    try:
        _check_archive(content)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about styles and extensions, which are not read
            return gather(_read(content, sheet, notes), workbook=True)
    except TableError:
        raise
    except Exception as error:  # a damaged part can make openpyxl raise anything
        raise TableError(f"The workbook is damaged ({printable(error, 80)}). {SAVE_AS}") from None


def _check_archive(content: bytes) -> None:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        # zipfile never unpacks more than a member's stated size.
        sizes = {member.filename: member.file_size for member in archive.infolist()}
    if "content.xml" in sizes:
        raise TableError(f"The file is an OpenDocument (ods) file. {SAVE_AS}")
    if not any(name.startswith("xl/") and name.endswith("workbook.xml") for name in sizes):
        raise TableError(f"The file is a zip archive, but not an xlsx workbook. {SAVE_AS}")
    if sum(sizes.values()) > limits.UNPACKED_BYTES:
        raise TableError(
            f"The workbook unpacks to more than {limits.UNPACKED_BYTES:,} bytes, "
            "which is the limit. Save the sheet as CSV."
        )


def _read(content: bytes, wanted: str | None, notes: list[str]) -> list[list[Cell]]:
    sheets = _sheets(content, values=False)
    sheet = _only_table(sheets, notes) if wanted is None else _named(sheets, wanted)
    rows = [
        [UNCALCULATED if cell.data_type == "f" else _plain(cell.value) for cell in cells]
        for cells in _cells(sheet)
    ]
    # openpyxl gives either formulas or their stored values, so formulas need a second pass.
    if any(UNCALCULATED in row for row in rows):
        for row, cells in zip(
            rows, _cells(_sheets(content, values=True)[sheet.title]), strict=True
        ):
            for position, cell in enumerate(cells):
                if cell.value is not None or cell.data_type == "str":
                    row[position] = _plain(cell.value)
    _mark_merged(rows, sheet)
    for row in rows:
        while row and row[-1] == "":
            row.pop()
    return rows


def _mark_merged(rows: list[list[Cell]], sheet: Any) -> None:
    """Mark the cells that are merged with the one above, which would pass for missing values."""
    with sheet._get_source() as source:  # in its read-only mode, openpyxl does not list them
        ranges = _MERGED_RANGE.findall(source.read())
    for letters, first, last in ranges:
        position = column_index_from_string(letters.decode()) - 1
        for row in rows[int(first) : int(last)]:
            if any(cell != "" for cell in row):
                row.extend([""] * (position + 1 - len(row)))
                row[position] = MERGED


def _sheets(content: bytes, *, values: bool) -> dict[str, Any]:
    book = openpyxl.load_workbook(
        io.BytesIO(content), read_only=True, data_only=values, keep_links=False
    )
    return {sheet.title: sheet for sheet in book.worksheets}


def _only_table(sheets: dict[str, Any], notes: list[str]) -> Any:
    """Choose the visible sheet that has several columns, or else the one that has anything."""
    filled = {
        name: [sum(cell.value is not None for cell in row) for row in islice(_cells(sheet), 1000)]
        for name, sheet in sheets.items()
        if sheet.sheet_state == "visible"
    }
    used = [name for name, counts in filled.items() if any(counts)]
    tables = [name for name in used if max(filled[name]) > 1] or used
    if not tables:
        raise TableError("The workbook's visible sheets are empty. Name a file with a table.")
    if len(tables) > 1:
        raise TableError(f"The workbook has the sheets {listed(used, 20)}. Give --sheet NAME.")
    if len(used) > 1:
        notes.append(f"Read the sheet {quoted(tables[0])}. For another, give --sheet.")
    return sheets[tables[0]]


def _named(sheets: dict[str, Any], wanted: str) -> Any:
    known = {str(number): sheet for number, sheet in enumerate(sheets.values(), 1)}
    known |= {folded(name): sheet for name, sheet in sheets.items()}
    if folded(wanted) not in known:
        raise TableError(
            f"The workbook has no sheet {quoted(wanted)}. "
            f"Give --sheet one of {listed(list(sheets), 20)}."
        )
    return known[folded(wanted)]


def _cells(sheet: Any) -> Iterator[tuple[Any, ...]]:
    sheet.reset_dimensions()  # some programs state too small a size, which would drop rows
    total = 0
    for number, row in enumerate(sheet.iter_rows(), 1):
        total += len(row)
        limits.check(number, limits.ROWS, "rows")
        limits.check(total, limits.CELLS, "cells")
        yield row


def _plain(value: object) -> Cell:
    match value:
        case None:
            return ""
        case bool():
            return str(value).upper()
        case int() | float():
            return value
        case datetime.datetime() if value.time() == datetime.time():
            return value.date().isoformat()
    return tidy(str(value))
