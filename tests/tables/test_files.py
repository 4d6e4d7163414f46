import csv
import gzip
import io
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from fedmeta.cli import table_options
from fedmeta.core.errors import FedmetaError
from fedmeta.tables import TableError, TableFormat, limits, read_table
from fedmeta.tables.export import as_csv

SQUARES = "".join(f"{n},{n * n}\n" for n in range(99)).encode()


def zipped(name):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr(name, "a,b\n1,2\n")
    return content.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \n,,\n", "is empty"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(99), "xls"),
        (zipped("content.xml"), "ods"),
        (zipped("table.csv"), "zip archive"),
        (gzip.compress(SQUARES), "gzip"),
        (gzip.compress(b"a,b\n1,2\n", mtime=0), "not text"),
        (b"%PDF-1.4\n", "pdf"),
        (np.random.default_rng(0).bytes(5000), "not text"),
        (np.arange(999).tobytes(), "not text"),
        (b"a,b\n1,2\n3,\x004\n", "not text"),
        (b"a,b\n1,2\n3,\x004\n" + b"yes,no\n" * 99, "Line 3 has a NUL"),
        (b'[{"a": 1, "b": 2}]', "JSON"),
        (b"<html><table>", "HTML"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_table_is_refused(read, content, message):
    with pytest.raises(TableError, match=message):
        read(content)


def test_a_path_must_be_a_file(tmp_path):
    with pytest.raises(TableError, match="is a folder"):
        read_table(tmp_path)
    with pytest.raises(TableError, match="No such file"):
        read_table(tmp_path / "absent.csv")


@pytest.mark.parametrize(
    ("encoding", "word"),
    [("cp1252", "José Peña"), ("cp1252", "Tromsø"), ("utf-8", "é")],
)
def test_one_word_among_many_rows_tells_the_encoding(read, encoding, word):
    filler = "Paris,12\n" * 3000
    table = read(f"city,n\n{filler}{word},3\n{filler}".encode(encoding))
    assert set(table.column("city").categories()[0]) == {"Paris", word}
    assert any(encoding in note for note in table.notes) == (encoding != "utf-8")


@pytest.mark.parametrize(
    ("encoding", "header", "cities"),
    [
        ("cp1250", "miasto;wiek", ["Gdańsk", "Kraków", "Łódź"]),
        ("cp1251", "город;возраст", ["Казань", "Москва", "Новосибирск"]),
        ("cp932", "都市;年齢", ["さいたま", "大阪", "東京"]),
    ],
    ids=["Polish", "Russian", "Japanese"],
)
def test_a_table_in_another_code_page_is_read_with_a_note(read, encoding, header, cities):
    rows = "".join(f"{city};{20 + age}\r\n" for age, city in enumerate(cities * 9))
    table = read(f"{header}\r\n{rows}".encode(encoding))
    assert table.names == header.split(";")
    assert table.column(table.names[0]).categories()[0] == cities
    assert encoding in table.notes[0]


@pytest.mark.parametrize("header", ["Größe;Alter", "âge;durée", "año;peso", "income £;age"])
def test_a_western_header_above_numbers_keeps_its_letters(read, header):
    content = f"{header}\n".encode("cp1252") + SQUARES.replace(b",", b";") * 9
    assert read(content).names == header.split(";")


@pytest.mark.parametrize("word", ["é", "€", "✓", "😀"], ids=ascii)
def test_utf8_is_recognised_however_late_it_shows(read, word):
    table = read("city,n\n" + f"{'Paris' * 200},12\n" * 300 + f"{word},3\n")
    assert word in table.column("city").categories()[0]
    assert not table.notes


def test_the_encoding_option_is_held_to(read):
    content = "city,n\nRome,1\nŁódź,2\n".encode("cp1250")
    assert read(content, encoding="cp1250").column("city").categories()[0] == ["Rome", "Łódź"]
    with pytest.raises(TableError, match="Line 3 is not utf-8"):
        read(content, encoding="utf-8")


@pytest.mark.parametrize(
    ("option", "value"),
    [("encoding", "klingon"), ("encoding", "hex"), ("delimiter", ";;"), ("decimal", ";")],
)
def test_a_bad_option_is_named(option, value):
    with pytest.raises(TableError, match=f"--{option} cannot be '{value}'"):
        TableFormat(**{option: value})


@pytest.mark.parametrize(
    ("limit", "size"),
    [("BYTES", 16), ("ROWS", 3), ("COLUMNS", 2), ("CELLS", 6), ("CELL_LENGTH", 5)],
)
def test_a_limit_is_the_last_size_that_is_read(read, monkeypatch, limit, size):
    text = "a,b\n1,2\n3,45678\n"
    monkeypatch.setattr(limits, limit, size)
    assert len(read(text)) == 2
    monkeypatch.setattr(limits, limit, size - 1)
    with pytest.raises(TableError, match=f"more than {size - 1} .*limit"):
        read(text)


def test_a_command_reads_a_pipe_and_keeps_notes_off_standard_output():
    script = "from fedmeta.cli.table_options import read; print(len(read('-', 'a, b')))"
    done = subprocess.run(
        [sys.executable, "-c", script], input="Title\n1;2\n3;4\n", capture_output=True, text=True
    )
    assert (done.stdout, done.stderr) == ("2\n", "Skipped as a title: row 1 ('Title').\n")


def test_names_are_split_as_csv():
    assert table_options.names('a, b ,"c, d"') == ["a", "b", "c, d"]
    assert table_options.names("") == []
    with pytest.raises(FedmetaError, match="Cannot split"):
        table_options.names('a,"b')


def test_exported_text_cannot_run_as_a_formula():
    content = as_csv(["=name"], [["=1+1", " @x", "-2+3", "-", "-5", "a,b", -0.5, None]])
    assert list(csv.reader(io.StringIO(content.decode()))) == [
        ["'=name"],
        ["'=1+1", "' @x", "'-2+3", "-", "-5", "a,b", "-0.5", ""],
    ]


@pytest.mark.parametrize(
    ("name", "delimiter", "skipped", "unnamed", "rows"),
    [
        ("adult.data", ",", 0, 15, 32561),
        ("adult.test", ",", 1, 15, 16281),
        ("crx.data", ",", 0, 16, 690),
        ("winequality-red.csv", ";", 1, 0, 1599),
        ("winequality-white.csv", ";", 1, 0, 4898),
        ("bayarea_bike_trips_2014-09.csv", ",", 1, 0, 31682),
    ],
)
@pytest.mark.slow
def test_real_tables_agree_with_numpy(real_data, labels, name, delimiter, skipped, unnamed, rows):
    path = real_data / "tables" / name
    if not path.exists():
        pytest.skip(f"FEDMETA_DATA has no tables/{name}")
    table = read_table(path, TableFormat(columns=[f"c{i}" for i in range(unnamed)] or None))
    lines = [line for line in path.read_text().splitlines()[skipped:] if line]
    expected = np.char.strip(np.loadtxt(lines, str, delimiter=delimiter))
    assert len(table) == rows
    for column, cells in zip(map(table.column, table.names), expected.T, strict=True):
        if column.is_numeric:
            values = np.where(cells == "?", "nan", cells).astype(float)
            np.testing.assert_equal(column.numbers(), values)
        else:
            assert [label or "?" for label in labels(column)] == cells.tolist()
