"""Of two files that differ in one row, one is refused or their other rows are read alike."""

import csv
import io
import random

import numpy as np
import openpyxl
import pytest

from fedmeta.core.errors import FedmetaError
from fedmeta.privacy import rows

COLUMNS = [
    ["1.234", "2.500", "7"],
    ["1,234", "2,500"],
    ["1.234", "1.234", "0.5"],
    ["1.234", "1,234", "1,5"],
    ["1.234,5", "1.000", ""],
    ["0,5", "2", "NA"],
    ["0.5", "", "?"],
    ["1", "0", "1.000", "1,000"],
    ["5%", "0"],
    ["yes", "no", "-", "NA"],
    ["-", "no"],
    ["Zürich", "Oslo", "Gdańsk"],
    ["NA", "EU", "", "Total", "average"],
    ['5"', "Oslo", "Oslo;", "a;b"],
    ["01/02/2024", "03/04/2024", "NA", "2024-02-01"],
]
ODD_CELLS = [
    *("1,5", "1.5", "1,234,567", "1.234.567", "1.234,5", "1,234", "1.234", "50%", "$3", "12"),
    *("", "", "NA", "maybe", "yes", "+", "13/01/2024", "01/13/2024", "1/2/24", "é", "Łódź"),
    *("Total", "Source: me", "# x", "x", "y", "z", "a\nb", "a;b", "a,b", "a|b"),
]
ODD_LINES = [
    "",
    '"',
    '"a',
    'a"',
    '1{0}"a',
    'a"{0}1',
    "{0}",
    "{0}{0}",
    "Made by Ann",
    "y{0}x",
    "x{0}y",
]
ENDINGS = [
    [],
    [],
    [],
    [],
    [["Total", "SUM"]],
    [[], ["Made by Ann"]],
    [["Source: x", ""]],
    [[""], [""]],
]
QUESTIONS = [
    lambda table: table.column("x").numbers(),
    lambda table: table.column("x").decisions(),
    lambda table: table.column("x").decisions("no"),
    lambda table: table.column("x").decisions("-"),
    lambda table: table.column("y").numbers(),
    lambda table: rows.places(table.column("x"), ["NA", "Zürich", "Gdańsk", "Oslo", "1.234"]),
    *(
        lambda table, test=test: rows.meeting(table, test)
        for test in ("x=?", "x!=EU", "x=true", "x=1234", 'x="1"')
    ),
]
DATES = [lambda table: rows.meeting(table, "x<2024-01-20", "day-first")]


def line(cells, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerow(cells)
    return text.getvalue().replace('"5"""', '5"')  # as a person would type it


def sheet(table):
    book, content = openpyxl.Workbook(), io.BytesIO()
    for row in table:
        book.active.append([cell or None for cell in row])
    book.save(content)
    return content.getvalue()


def neighbours(rng, workbook, columns):
    """Return two files that differ in one row below the header, and how to read them."""
    width, delimiter = rng.choice([1, 2, 2, 3]), rng.choice(",,;;\t|")
    kinds = [rng.choice(columns) for _ in range(width)]
    names = ["x", "y", "z"][:width]
    table = [[rng.choice(kind) for kind in kinds] for _ in range(rng.randint(2, 7))]

    def odd_row():
        row = [rng.choice(kind) for kind in kinds]
        for _ in range(rng.choice([1, 1, 2, 3])):
            row[rng.randrange(width)] = rng.choice(ODD_CELLS)
        return row

    if rng.random() < 0.4:
        table.insert(rng.randint(0, len(table)), odd_row())
    ending = rng.choice(ENDINGS)
    if ending and "SUM" in ending[0] and width > 1:
        table = [[row[0], str(n), *row[2:]] for n, row in enumerate(table, 1)]
        ending = [["Total", str(sum(range(len(table) + 1)))]]
    table += [(row + [""] * width)[:width] if rng.random() < 0.7 else row for row in ending]
    options = {"columns": names} if rng.random() < 0.3 else {}
    top = [] if options else [*rng.choice([[], [], [["Loans"], []]]), names]
    at = rng.choice([0, len(table) - 1, len(table), rng.randrange(len(table))])
    after = at + rng.choice([0, 1, 1])  # the row is added, or replaces one
    if workbook:
        other = [*table[:at], rng.choice([odd_row(), odd_row(), []]), *table[after:]]
        return sheet(top + table), sheet(top + other), options
    encoding = rng.choice(["utf-8", "utf-8", "utf-8", "cp1252", "cp1250"])
    head, lines = (
        [line(row, delimiter).encode(encoding, "replace") for row in part] for part in (top, table)
    )
    odd = line(odd_row(), delimiter)
    if rng.random() < 0.25:
        odd = rng.choice(ODD_LINES).format(delimiter) + "\n"
    changed = [*lines[:at], odd.encode(rng.choice([encoding, "cp1250"]), "replace"), *lines[after:]]
    return b"".join(head + lines), b"".join(head + changed), options


def readings(read, content, options, questions):
    """Return each question's value for each row, or None where it is refused."""

    def attempt(action, *arguments, **keywords):
        try:
            return action(*arguments, **keywords)
        except FedmetaError:
            return None

    table = attempt(read, content, **options)
    found = [None if table is None else attempt(each, table) for each in questions]
    return [None if each is None else np.nan_to_num(each, nan=-7).tolist() for each in found]


def differ_in_one_row(one, other):
    def without_one(values):
        return {tuple(values), *((*values[:i], *values[i + 1 :]) for i in range(len(values)))}

    return bool(without_one(one) & without_one(other))


def compare(read, seeds, *, strict=True, workbook=False, dated=False):
    """Return how many readings could be compared, and the files in which other rows changed."""
    questions, columns = (DATES, COLUMNS[-1:]) if dated else (QUESTIONS, COLUMNS)
    compared, swayed = 0, []
    for seed in seeds:
        *files, options = neighbours(random.Random(seed), workbook, columns)
        one, other = (
            readings(read, each, options | {"strict": strict}, questions) for each in files
        )
        pairs = [pair for pair in zip(one, other, strict=True) if None not in pair]
        compared += len(pairs)
        if wrong := [pair for pair in pairs if not differ_in_one_row(*pair)]:
            swayed.append((seed, files if not workbook else None, options, wrong[0]))
    return compared, swayed


def test_one_row_never_changes_how_the_others_are_read(read):
    compared, swayed = compare(read, range(40))
    assert not swayed
    assert compared > 40


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "settings"),
    [(2000, {}), (200, {"workbook": True}), (200, {"dated": True})],
    ids=["text", "workbooks", "dates"],
)
def test_nor_does_it_in_many_more_files(read, count, settings):
    compared, swayed = compare(read, range(40, 40 + count), **settings)
    assert not swayed
    assert compared > count / 10


@pytest.mark.slow
def test_these_files_do_sway_a_reading_that_is_not_strict(read):
    assert len(compare(read, range(400), strict=False)[1]) > 5
