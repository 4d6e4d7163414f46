"""Detect a text's delimiter. `csv.Sniffer` is defeated by title rows and decimal commas."""

import csv
import io
from contextlib import suppress
from itertools import groupby, islice

from fedmeta.tables import numbers
from fedmeta.tables.cells import is_missing
from fedmeta.tables.errors import TableError, quoted
from fedmeta.tables.format import TableFormat

# In a tie the comma loses, since it also stands within numbers and sentences.
_DELIMITERS = "\t;|,"
_NONE = "\0"  # the delimiter for a table of one column, since no text has it
_SAMPLE_ROWS = 200
_SAMPLE_CHARACTERS = 2**20


def detect_delimiter(text: str, format: TableFormat) -> str:
    sample = text[:_SAMPLE_CHARACTERS]
    delimiter = _detect(sample, format)
    if format.strict and any(each in sample for each in _DELIMITERS):
        _refuse_deciding_row(_records(sample, delimiter), delimiter, format)
    return delimiter


def _records(sample: str, delimiter: str) -> list[str]:
    """Return the text of each row that detection can reach, even with one row taken out."""
    lines = io.StringIO(sample).readlines()
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    records, start, filled = [], 0, 0
    with suppress(csv.Error):  # the full reading reports this error, with its row
        for row in reader:
            records.append("".join(lines[start : reader.line_num]))
            start, filled = reader.line_num, filled + bool("".join(row).strip())
            if filled > _SAMPLE_ROWS:
                break
    return records


def _refuse_deciding_row(records: list[str], delimiter: str, format: TableFormat) -> None:
    """Refuse a file that would have another delimiter without one of its rows."""
    filled = [index for index, record in enumerate(records) if record.strip()]
    if len(filled) < 2:
        return
    # A header that has no other delimiter settles it, since another would give other names.
    telling = "".join(records) if format.columns else records[filled.pop(0)]
    is_single = format.columns is not None and len(format.columns) == 1
    if not is_single and [each for each in _DELIMITERS if each in telling] == [delimiter]:
        return
    for index in filled:
        if _detect("".join(records[:index] + records[index + 1 :]), format) != delimiter:
            raise TableError(
                f"Row {index + 1} alone decides where the other rows are split: "
                f"{quoted(records[index].strip())}. Give --delimiter. For a table of one column, "
                "give a character that it does not have, such as tab."
            )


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
