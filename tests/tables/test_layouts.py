"""However a table is saved, it gives the same values or an error that names the row."""

import csv
import io
import re
import unicodedata

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedmeta.tables import TableError

NAMES = ["city", "age", "pay", "ok"]
HEADER = "city,age,pay,ok\n"
ROWS = "Zürich,34,1200.5,yes\nSão João,,80.25,no\nGenève,51,7,yes\nZürich,28,0.5,no\n"
CLEAN = HEADER + ROWS
FIRST, REST = ROWS.split("\n", 1)


def each_line(pattern, text=CLEAN):
    return "".join(pattern.format(line) + "\n" for line in text.splitlines())


def in_quotes(text):
    return each_line('"{}"', text.replace(",", '","'))


@pytest.fixture
def assert_clean(labels):
    def assert_clean(table):
        assert labels(table.column("city")) == ["Zürich", "São João", "Genève", "Zürich"]
        np.testing.assert_equal(table.column("age").numbers(), [34, np.nan, 51, 28])
        assert table.column("pay").numbers().tolist() == [1200.5, 80.25, 7, 0.5]
        assert table.column("ok").decisions().tolist() == [1, 0, 1, 0]

    return assert_clean


FORMS = {
    "clean": lambda text: text,
    "semicolons": lambda text: text.replace(",", ";"),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "quoted decimal commas": lambda text: in_quotes(text).replace(".", ","),
    "tabs": lambda text: text.replace(",", "\t"),
    "pipes": lambda text: text.replace(",", "|"),
    "declared": lambda text: "\ufeffsep=~\r\n" + text.replace(",", "~"),
    "cr": lambda text: text.replace("\n", "\r"),
    "crlf": lambda text: text.replace("\n", "\r\n") + "\x1a",
    "crcrlf": lambda text: text.replace("\n", "\r\r\n"),
    "no last newline": str.rstrip,
    "spaces": lambda text: each_line(" {}\xa0", text.replace(",", " , ")),
    "spaces round quotes": lambda text: each_line(" {} ", in_quotes(text).replace(",", " , ")),
    "decomposed": lambda text: unicodedata.normalize("NFD", text),
    "trailing delimiters": lambda text: each_line("{},", text),
    "blank columns": lambda text: each_line(",,{},,", text.replace(",", ",,")),
    "blank rows": lambda text: each_line("\n,,,\n{}\n  ", text),
    "question marks": lambda text: text.replace(",,", ",?,"),
    "title": lambda text: "Loans\n\n" + text,
    **{
        name: lambda text, name=name: text.encode(name)
        for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
    },
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("text", "columns"), [(CLEAN, None), (CLEAN, NAMES), (ROWS, NAMES)])
def test_every_form_gives_the_clean_values(read, assert_clean, form, text, columns):
    assert_clean(read(FORMS[form](text), columns=columns))


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("Loans, by city\n" + CLEAN, "title: row 1"),
        ("Loans,,,\nExported:,2024-01-31,,\n,,,\n" + CLEAN, "title: row 1 .'Loans'., and 1 more"),
        ("# one, two, three, four\n" + CLEAN, "title: row 1"),
        (f"{HEADER}{FIRST}\n\ufeff{HEADER}{REST}", "repeated header: row 3"),
        (each_line("{}\n", f"{HEADER}{FIRST}\n{HEADER}{REST}"), "repeated header: row 5"),
        (CLEAN + "Total,113,1288.25,\n", "totals: row 6"),
        (HEADER + "TOTAL:,,1288,\n" + ROWS, "totals: row 2"),
        (CLEAN + "Total,,1288.25,\n\nMade by Ann,,,\nin May,,,\n", "footnote: row 8"),
        (f"{HEADER}{FIRST}\n,,,\n\n{REST}", "blank: row 3, and 1 more"),
        (CLEAN + "Gesamtergebnis,,1288.25,\n", "totals: row 6"),
        (CLEAN + "Total général,,1288.25,\n", "totals: row 6"),
        (CLEAN + "Source: the bank\n", "footnote: row 6"),
        ("," + HEADER + each_line("7,{}", ROWS), "lack of a name: column 1"),
    ],
)
def test_what_is_not_data_is_skipped_with_a_note(read, assert_clean, text, note):
    table = read(text)
    assert_clean(table)
    assert any(re.search(note, each) for each in table.notes), table.notes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "Bern,40,yes\n", "Row 6 has 3 cells, not 4"),
        (CLEAN + "Bern\n", "Row 6 has 1 cell, not 4"),
        (HEADER + "Bern,40,1,5,yes\n" + ROWS, "Row 2 has 5 cells, not 4"),
        (CLEAN + "Bern,1,1,\nBern,40,1,5,\n", "Row 7 has 5 cells, not 4"),
        (each_line("{},") + "Bern,40,yes,\n", "Row 6 has 4 cells, not 5"),
        (HEADER.replace("\n", ",\n") + ROWS + "Bern,40,1,5,yes\n", "Row 6 has 5 cells, not 4"),
        (HEADER + each_line("7,{}", ROWS), "Row 2 has 5 cells, not 4"),
        (HEADER + '\n"' + ROWS, "Row 3 has a quote"),
        (HEADER + '"' + ROWS * 2000, "Row 2 has a quote"),
        (HEADER + '",1,2,no\n' + ROWS + '",3,4,no\n', "Row 2, column 1 opens a quote"),
        (CLEAN + "Total,1,2,\n", "Row 6 looks like a summary"),
        (CLEAN + "Sum,113,1288.25,\nMean,37.7,322,\n", "Row 6 looks like a summary"),
        (CLEAN + "Subtotal,,1288.25,\n" + ROWS, "Row 6 looks like a summary"),
        (CLEAN + ",113,1288.25,\n", "Row 6 looks like a summary"),
        (HEADER + "-,years,EUR,-\n" + ROWS, "Row 2 looks like units"),
        (HEADER + ",,EUR,\n" + ROWS, "Row 2 looks like units"),
        (CLEAN + "\nCount,3,4,\nMax,51,1200.5,\n", "Row 7 looks like a summary"),
        ("city\nOslo\nRome\nOslo\nSource: x\n", "Row 5 could be a footnote"),
        (ROWS, "Row 1 looks like data.*Name the 4 columns with --columns"),
        ("m,no\nf,yes\nm,yes\n", "Row 1 looks like data"),
        ("1,5;2,5\n3,5;4,5\n", "Row 1 looks like data"),
        (HEADER, "no rows of data"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_doubtful_row_is_refused(read, text, message):
    with pytest.raises(TableError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("text", "columns", "message"),
    [
        (CLEAN, ["a", "b", "c", "d"], "Row 1 looks like a header.*Leave out --columns"),
        ("a,b\nAnn,Rome\nBo,Oslo\n", ["b", "a"], "Row 1 looks like a header"),
        ("sex,job\n" + "m,cook\nw,vet\n" * 4, ["a", "b"], "Row 1 looks like a header"),
        (ROWS, NAMES[:3], "names 3 columns, but the table has 4"),
        (ROWS, [*NAMES, "more"], "names 5 columns, but the table has 4"),
        ("Bern,,,\n" + ROWS, NAMES, "Row 1 has only 'Bern'"),
        ("Bern,40\n" + ROWS, NAMES, "Row 1 has 2 cells"),
        (ROWS, ["a", "a"], "'a' twice"),
        (ROWS, ["a", " "], "empty name"),
    ],
)
def test_columns_must_fit_the_file(read, text, columns, message):
    with pytest.raises(TableError, match=message):
        read(text, columns=columns)


@pytest.mark.parametrize("row", ["Zürich,,,", ",40,,", "?,?,?,?", "Bern,,,no", ",,,yes"])
def test_a_sparse_row_is_data_wherever_it_stands(read, row):
    for text in (f"{row}\n{ROWS}", f"{FIRST}\n{row}\n{REST}", f"{ROWS}{row}\n"):
        assert len(read(text, columns=NAMES)) == len(read(HEADER + text)) == 5


def test_a_category_called_total_is_kept(read, labels):
    table = read("firm,sales\nTotal,5\nShell,7\nBP,4\n")
    assert labels(table.column("firm")) == ["Total", "Shell", "BP"]
    assert "Read as data" in table.notes[0]


STAFF = "name,dept,pay\n" + "".join(f"p{i},d{i % 3},{1000 + i}\n" for i in range(10))


@pytest.mark.parametrize(
    "text",
    [
        STAFF + "Suma,,10045\n",
        STAFF + "All,all,10045\n",
        "k,n\na,1\nb,4\nTotal,5\nc,2\nTotal,2\nd,7\n",
        "k,n\na,1\nb,4\nTotal,5\nc,2\nd,7\nTotal,9\nTotal,14\n",
    ],
    ids=lambda text: text[-12:],
)
def test_rows_of_sums_are_refused_whatever_their_text(read, text):
    with pytest.raises(TableError, match="looks like a summary"):
        read(text)


@pytest.mark.parametrize(
    ("text", "rows", "note"),
    [
        ("k,j,n\na,x,1\nb,y,2\nc,,3\n", 3, "sums of the rows above: row 4"),
        (STAFF + "\nq1,,10\nq2,,1009\n", 12, "set apart by a blank row: row 13"),
        ("op,n\ntotal,2\npartial,1\ntotal,0\npartial,1\npartial,0\n", 5, "labelled"),
        ("r,n\ngood,5\naverage,\npoor,7\naverage,3\n", 4, "labelled"),
        ("op,n\nhip,5\nhand,3\nTotal knee,4\n", 3, "labelled"),
        ("city\nOslo\nRome\nOslo\n\nSource: x\n", 3, "Skipped as a footnote: row 6"),
        ("x\n1\n\n3\n7\n\n", 4, "missing cell: blank row 3."),
    ],
    ids=lambda value: str(value)[-12:],
)
def test_what_may_be_data_or_not_gets_a_note(read, text, rows, note):
    table = read(text)
    assert len(table) == rows
    assert note in "\n".join(table.notes)


def test_a_single_column_that_reads_in_two_ways(read):
    text = "Weight, kg\n70,5\n80,2\n"
    with pytest.raises(TableError, match="--decimal comma for one"):
        read(text)
    assert read(text, decimal="comma").column("Weight, kg").numbers().tolist() == [70.5, 80.2]
    assert read(text, delimiter="comma").names == ["Weight", "kg"]
    with pytest.raises(TableError, match="Row 2 is blank"):
        read("x\n\n1\n\n2\n")
    assert "could be a header: row 1" in read("City\n" + "Oslo\nRome\n" * 5, columns=["x"]).notes[0]


def test_a_header_of_numbers_is_taken_when_columns_repeats_it(read):
    text = "land,2019,2020\nCH,1,2\nDE,3,4\n"
    with pytest.raises(TableError, match="repeat its names"):
        read(text)
    assert read(text, columns=["land", "2019", "2020"]).column("2020").numbers().tolist() == [2, 4]


def test_a_single_column(read, labels):
    assert read("x\n1,5\n2\n3,25\n").column("x").numbers().tolist() == [1.5, 2, 3.25]
    assert read("1,5\n2,5\n", columns=["x"], decimal=",").column("x").numbers().sum() == 4
    names = ["Ann", "who", "Lee, Bo", "Dee", "Eve"]
    assert labels(read("\n".join(["who", *names])).column("who")) == names


def test_cells_may_hold_delimiters_quotes_and_lines(read, labels):
    table = read('a,b\n"x; y, ""z""\nv, w",1\n5" disk,2\n')
    assert labels(table.column("a")) == ['x; y, "z"\nv, w', '5" disk']


def test_spaces_delimit_only_when_asked(read):
    table = read("  a   b\n  1  20 \n 30   4\n", delimiter="space")
    assert table.column("b").numbers().tolist() == [20, 4]


def test_a_cell_is_placed_by_the_row_in_the_file(read):
    assert read("Loans\n\n" + CLEAN).column("AGE ").place(1) == "row 5, column 'age'"


def test_equal_twins_are_one_column_and_spaces_get_a_hint(read):
    assert read("a,b,a\n1,2,1\n3,4,3\n").column("a").numbers().tolist() == [1, 3]
    with pytest.raises(TableError, match="--delimiter space"):
        read("age pay\n31 4.5\n45 6\n").column("age")


def test_a_name_must_mean_one_column(read):
    table = read("a,b,a,B\n1,2,3,4\n")
    assert table.column("B").numbers().tolist() == [4]
    with pytest.raises(TableError, match="Columns 1 and 3 are both named 'a'"):
        table.column("a")
    with pytest.raises(TableError, match=r"no column ' \[2Jc'. Its columns are 'a', 'b', 'a', 'B'"):
        table.column("\x1b[2Jc")


WORDS = st.sampled_from(["red", "a b", "x,y", "p;q", "u|v", 'say "hi"', "?", "", "é"])


@settings(max_examples=150)
@given(
    rows=st.lists(st.tuples(WORDS, st.integers(-99, 9999), WORDS), min_size=1, max_size=12),
    delimiter=st.sampled_from(",;\t|"),
    header=st.booleans(),
)
def test_no_row_that_a_program_wrote_is_lost(read, labels, rows, delimiter, header):
    text, names = io.StringIO(), ["first", "count", "last"]
    rows = [*rows, ("red", 1, "red")]  # with p;q in every row, either delimiter could be meant
    csv.writer(text, delimiter=delimiter).writerows([names] * header + rows)
    table = read(text.getvalue(), columns=None if header else names)
    assert table.column("count").numbers().tolist() == [row[1] for row in rows]
    assert labels(table.column("last")) == [row[2].strip("?") or None for row in rows]


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from([*'\n\n\n,,,;\t" .-%$?0129eay#', "Total", "1e999"]), max_size=40),
    st.sampled_from([None, ["a"], ["a", "y"]]),
)
def test_any_text_is_read_or_refused_in_one_printable_line(read, pieces, columns):
    messages = []

    def attempt(action, *arguments, **options):
        try:
            return action(*arguments, **options)
        except TableError as error:
            messages.append(str(error))

    if table := attempt(read, "".join(pieces), columns=columns):
        messages += table.notes
        for column in filter(None, (attempt(table.column, name) for name in table.names)):
            assert len(column) == len(table)
            for action in (column.numbers, column.categories, column.decisions):
                attempt(action)
            attempt(column.decisions, "a")
    assert all(message.isprintable() for message in messages)
