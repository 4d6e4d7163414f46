"""Each way in which one row could sway the others is refused by name, and usual files are read."""

import numpy as np
import pytest

from fedmeta.privacy import PrivacyError, rows
from fedmeta.tables import TableError

LEVELS = "site,level\n" + "a,1.234\n" * 99
PAY = "name,pay\n" + "".join(f"p{n},{n}\n" for n in range(1, 7))


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (LEVELS + 'a,"1,5"\n', {}, "row 101, column 'level', '1,5'.*means 1234.*--decimal"),
        (LEVELS + 'a,"1,5"\n' * 2, {}, "row 101.*--decimal"),
        (LEVELS + "a,1.234.567\n", {}, "row 101.*--decimal"),
        (LEVELS.replace("a,", "3,").replace(",", ";") + "0,5;1\n", {}, "row 101, column 'site'"),
        ("site;level\n" + "0,5;1.234\n" * 9 + "0,5;1.5\n", {}, "row 2, column 'site'.*--decimal"),
        ("site,level\nZürich,1\n".encode() + b"Gen\xe8ve,2\n", {}, "line 3 cannot.*--encoding"),
        ("1,5;2\n" * 5 + "3,4\n" + "1,5;2\n", {"columns": ["a", "level"]}, "Row 6.*--delimiter"),
        ('a,b,level\nx,"y\nx,y,1\nx,5",2\n', {}, "Row 2, column 2 opens a quote"),
        (PAY + "Total,21\np7,7\n", {}, "Row 8 could be a total or data"),
        (PAY + "\np7,\np8,\n", {}, "Row 9 could be a footnote"),
        (PAY + "Source: me,\np7,7\n", {}, "Row 8 could be a footnote or data"),
        (PAY + ",\np7,7\n", {}, "Row 8 is blank"),
        (PAY + ",\n", {}, "Row 8 is blank"),
        ("level\n1\n2\n3\n\n4\n", {}, "Row 5 is blank"),
        ("level,pay,\nz,level,pay\n" + "a,1,2\n" * 4, {}, "Row 1 could be a title or the header"),
        (",1,\n" * 4 + ",1,2\n", {"columns": ["a", "level"]}, "Row 5.*--columns"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_row_that_could_sway_the_others_is_named(read, content, options, message):
    with pytest.raises(TableError, match=message):
        read(content, strict=True, **options).column("level").numbers()


def test_a_stray_comma_does_not_multiply_a_column_for_any_command(read):
    with pytest.raises(TableError, match=r"row 101.*--decimal"):
        read(LEVELS + 'a,"1,5"\n').column("level").numbers()


@pytest.mark.parametrize(
    ("text", "first"),
    [
        (LEVELS + "a,1.5\n", 1.234),
        ("site;level\n" + "a;1,234\n" * 99 + "a;1,5\n", 1.234),
        ("site;level\n" + "a;1.234\n" * 99 + "a;1.234,5\n" * 2, 1234),
        ("site;level\n" + "0,5;1.234\n" * 9, 1234),
        ("site,level\n" + 'a,"52,000"\n' * 99 + 'a,"1,200,000"\n' * 2, 52000),
        ("level\n1,5\n2\n3,25\n", 1.5),
    ],
    ids=range(6),
)
def test_a_column_that_is_all_one_way_needs_no_option(read, text, first):
    assert read(text, strict=True).column("level").numbers()[0] == first


@pytest.mark.parametrize(
    "text",
    [
        "Wages, by name\n\n" + PAY,
        PAY + "Total,21\n",
        PAY + "\nMade by Ann\n",
        PAY + ",\nSource: the bank,\n",
        PAY + ",\n,\n\n",
        PAY.replace("p4", "name,pay\n\np4"),
        PAY.replace("p4", "Müller").encode("cp1252"),
    ],
    ids=range(7),
)
def test_what_is_plainly_not_a_person_is_skipped(read, text):
    assert read(text, strict=True).column("pay").numbers().tolist() == [1, 2, 3, 4, 5, 6]


def test_letters_from_a_guessed_code_page_are_matched_only_once_it_is_named(read):
    content = ("город;возраст\n" + "{};20\n{};31\n".format("Казань", "Москва") * 9).encode("cp1251")
    table = read(content, strict=True)
    assert table.column("возраст").numbers().sum() == 9 * 51
    with pytest.raises(TableError, match=r"row 2.*--encoding cp1251"):
        table.column("город").texts()
    assert "Казань" in read(content, strict=True, encoding="cp1251").column("город").texts()[0]


def test_a_blank_row_of_a_workbook_could_be_a_person(read, workbook):
    with pytest.raises(TableError, match="Row 3 is blank"):
        read(workbook(data=[["a", "b"], [1, 2], [], [3, 4]]), strict=True)


@pytest.mark.parametrize("last", ["no", "yes", "+"])
def test_no_row_decides_what_a_dash_means(read, last):
    column = read(f"n,ok\n5,-\n9,no\n3,{last}\n").column("ok")
    np.testing.assert_equal([column.decisions(each)[0] for each in ("no", "-")], [0, 1])


@pytest.mark.parametrize("ending", ["\n", "\n\n", "\r\n\r\n\r\n"])
def test_blank_lines_may_end_a_table_of_one_column(read, ending):
    table = read("level\n1\n2\n3" + ending, strict=True)
    assert table.column("level").numbers().tolist() == [1, 2, 3]


def test_a_value_that_the_locale_could_not_decode_is_refused(read):
    table = read("city,n\nZürich,1\nOslo,2\n", strict=True)
    assert rows.meeting(table, "city=Zürich").tolist() == [True, False]
    with pytest.raises(PrivacyError, match="UTF-8 locale"):
        rows.meeting(table, "city=Zürich".encode().decode("ascii", "surrogateescape"))
