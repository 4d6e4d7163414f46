import datetime
import io
import re
import zipfile

import pytest

from fedmeta.tables import TableError, limits

SHEET = "xl/worksheets/sheet1.xml"


def edited(content, old, new):
    """Change a sheet's XML, to make what openpyxl does not write."""
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(result, "w") as target:
        assert old in source.read(SHEET)
        for name in source.namelist():
            part = source.read(name)
            target.writestr(name, part.replace(old, new) if name == SHEET else part)
    return result.getvalue()


def test_a_workbook_gives_the_categories_of_its_csv(read, workbook, labels):
    day = datetime.datetime(2024, 1, 31)
    rows = [
        ["Loans"],
        [],
        [None, "n", "ok", "when", "note"],
        [None, 2.0, True, day, " a "],
        [None, 1.234, False, day.replace(hour=9), 5],
        [None, "0,5", True, day.date()],
    ]
    book = read(workbook(data=rows))
    text = read(
        "n;ok;when;note\n2;TRUE;2024-01-31;a\n1,234;FALSE;2024-01-31 09:00:00;5\n"
        "0,50;TRUE;2024-01-31;\n"
    )
    assert book.names == text.names
    for name in book.names:
        assert labels(book.column(name)) == labels(text.column(name))
    assert book.column("n").numbers().tolist() == [2, 1.234, 0.5]
    assert book.column("ok").decisions().tolist() == [1, 0, 1]
    assert book.column("n").place(0) == "row 4, column 'n'"


def test_the_decimal_option_leaves_stored_numbers_alone(read, workbook):
    table = read(workbook(data=[["x"], [1.234], ["1.234"]]), decimal=",")
    assert table.column("x").numbers().tolist() == [1.234, 1234]


def test_a_formula_gives_its_stored_value(read, workbook):
    content = workbook(data=[["a", "b"], [1, "=A2*2"]])
    with pytest.raises(TableError, match=r"row 2, column 'b'.*no stored value"):
        read(content).column("b")
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        cell = re.search(rb'<c r="B2".*?</c>', archive.read(SHEET))[0]
    number = edited(content, cell, b'<c r="B2"><f>A2*2</f><v>2</v></c>')
    assert read(number).column("b").numbers().tolist() == [2]
    empty = edited(content, cell, b'<c r="B2" t="str"><f>""</f><v></v></c>')
    assert read(empty).column("b").missing.tolist() == [True]


def test_an_error_cell_spoils_only_its_column(read, workbook):
    table = read(workbook(data=[["a", "b"], [1, 2], [3, "#REF!"]]))
    assert table.column("a").numbers().tolist() == [1, 3]
    with pytest.raises(TableError, match="row 3, column 'b', '#REF!'"):
        table.column("b")


def test_a_merged_cell_is_not_taken_for_a_missing_one(read, workbook):
    content = workbook(data=[["Loans"], ["city", "n"], ["Oslo", 2], [None, 5], ["Rome", 4]])
    merges = b'<mergeCells><mergeCell ref="A1:B1"/><mergeCell ref="A3:A4"/></mergeCells>'
    table = read(edited(content, b"</sheetData>", b"</sheetData>" + merges))
    assert table.column("n").numbers().tolist() == [2, 5, 4]
    with pytest.raises(TableError, match="row 4, column 'city' is merged"):
        table.column("city")


def test_a_wrong_stated_size_drops_no_row(read, workbook):
    content = workbook(data=[["a", "b"], [1, 2], [3, 4]])
    assert len(read(edited(content, b'ref="A1:B3"', b'ref="A1:A2"'))) == 2


def test_a_sheet_is_chosen_only_if_it_alone_has_a_table(read, workbook):
    one, two = [["a", "b"], [1, 2]], [["c", "d"], [3, 4]]
    table = read(workbook(about=[["Made in May"]], empty=[], data=one))
    assert table.names == ["a", "b"]
    assert "'data'" in table.notes[0]
    both = workbook(May=one, June=two)
    assert read(both, sheet="june").names == read(both, sheet="2").names == ["c", "d"]
    for sheet in (None, "July"):
        with pytest.raises(TableError, match="'May', 'June'"):
            read(both, sheet=sheet)
    with pytest.raises(TableError, match="Leave out --sheet"):
        read("a,b\n1,2\n", sheet="May")


def test_a_damaged_workbook_is_refused(read, workbook):
    content = workbook(data=[["a"], [1]])
    entity = b'<!DOCTYPE worksheet [<!ENTITY e "x">]><worksheet'
    for broken in (
        content[:-99],
        edited(content, b"</sheetData>", b""),
        edited(content, b"<worksheet", entity),
    ):
        with pytest.raises(TableError, match="damaged"):
            read(broken)


def test_a_workbook_is_measured_before_it_is_unpacked(read):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("xl/workbook.xml", "")
        archive.getinfo("xl/workbook.xml").file_size = limits.UNPACKED_BYTES + 1
    with pytest.raises(TableError, match="unpacks to more than"):
        read(content.getvalue())


def test_a_cell_merged_both_down_and_across_is_refused(read, workbook):
    rows = [["n", "city", "town"], [2, "Oslo", None], [5, None, None], [4, "Rome", "Ostia"]]
    merges = b'</sheetData><mergeCells><mergeCell ref="B2:C3"/></mergeCells>'
    with pytest.raises(TableError, match="row 3, column 'city' is merged"):
        read(edited(workbook(data=rows), b"</sheetData>", merges)).column("city")
