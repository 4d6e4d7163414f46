import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedmeta.tables import TableError

MINUS = "\N{MINUS SIGN}"


@pytest.fixture(scope="module")
def column(read):
    """Read cells as the column `x` of a table with semicolons, from row 2."""

    def column(*cells, **options):
        return read("id;x\n" + "".join(f"k;{cell}\n" for cell in cells), **options).column("x")

    return column


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1,234.5", "1,000"], [1234.5, 1000]),
        (["1.234,5", "1.000"], [1234.5, 1000]),
        (["1,234,567", "12,34,567"], [1234567, 1234567]),
        (["1 234,5", "1\xa0000", "2\u202f000"], [1234.5, 1000, 2000]),
        (["1'234.5"], [1234.5]),
        (["0,125", "1,250"], [0.125, 1.25]),
        (["1234.567"], [1234.567]),
        (["7.1%", "50 %", "0", "1e1%"], [0.071, 0.5, 0, 0.1]),
        ([f"{MINUS}1,5", "+2", ",5", f"1,5E{MINUS}3"], [-1.5, 2, 0.5, 0.0015]),
        (["$1,200.50", "-$3", "$-4"], [1200.5, -3, -4]),
        (["12,50 €"], [12.5]),
        (["?", "", "NA", "n/a", "NaN", "NULL", "#N/A", "007"], [*[np.nan] * 7, 7]),
    ],
)
def test_numbers_as_people_write_them(column, cells, values):
    assert column(*cells).is_numeric
    np.testing.assert_equal(column(*cells).numbers(), values)
    assert column(*cells).missing.tolist() == np.isnan(values).tolist()


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1), st.booleans())
def test_a_float_survives_either_decimal_mark(column, values, comma):
    values = [*values, 0.5]
    cells = [repr(value).replace(".", "," if comma else ".") for value in values]
    assert column(*cells).numbers().tolist() == values


@pytest.mark.parametrize("cell", ["4O", "inf", "1_000", "1,2,3", "1.2.2024", "-", "(5)", "1 2"])
def test_what_is_not_a_number_is_named(column, cell):
    assert not column("1", cell).is_numeric
    with pytest.raises(TableError, match=re.escape(f"row 3, column 'x', '{cell}' is not a number")):
        column("1", cell).numbers()


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["5", "1.234"], "'1.234' could have.*--decimal"),
        (["5", "1,234"], "'1,234' could have.*--decimal"),
        (["1.5", "2,5", "3.5"], "'2,5' does not fit the decimal mark '.'"),
        (["5%", "7"], "'7' lacks the %"),
        (["$5", "€7"], "'€7' lacks the"),
        (["1", "1e999"], "'1e999' is too large"),
        (["1", "#DIV/0!"], "'#DIV/0!' is a spreadsheet error"),
    ],
)
def test_unclear_numbers_are_refused(column, cells, message):
    with pytest.raises(TableError, match=f"row 3, column 'x', {message}"):
        column(*cells).numbers()


def test_the_decimal_option_settles_a_doubt_and_is_held_to(column):
    assert column("1.234", decimal="point").numbers() == 1.234
    assert column("1.234", decimal="comma").numbers() == 1234
    with pytest.raises(TableError, match="that --decimal gives"):
        column("1.5", decimal=",").numbers()


def test_the_rest_of_the_table_settles_a_doubt(read):
    for text, value in (("x;y\n1.234;0,5\n", 1234), ("x|y\n1.234|0.5\n", 1.234)):
        table = read(text)
        assert table.column("x").numbers() == value
        assert f"as {value}, by the decimal mark of column 'y'" in table.notes[-1]
    assert read("x,y\n1.234,5\n").column("x").numbers() == 1.234
    for text in ('x,y\n"1,234",5\n', "x;y;z\n1.234;0,5;0.5\n"):
        with pytest.raises(TableError, match="--decimal"):
            read(text).column("x").numbers()


@pytest.mark.parametrize(
    ("text", "decimal", "values"),
    [
        ('id,opts,x\n1,"1,2",1.752\n2,3,1.803\n', "point", [1.752, 1.803]),
        ("Name;Zeit;x\nA;8.30;52.000\n", "comma", [52000]),
    ],
)
def test_a_mark_that_goes_against_the_delimiter_is_not_borrowed(read, text, decimal, values):
    with pytest.raises(TableError, match="--decimal"):
        read(text).column("x").numbers()
    assert read(text, decimal=decimal).column("x").numbers().tolist() == values


def test_equal_numbers_are_one_category_but_codes_are_not(column):
    labels, codes = column("10", "1,50", "?", "1,5", "2,0", "2", "02", "9" * 20).categories()
    assert labels == ["1.5", "02", "2", "10", "9" * 20]
    assert codes.tolist() == [3, 0, -1, 0, 2, 2, 1, 4]


def test_text_categories_keep_their_spelling(column):
    assert column("b", "None", "B", " b ", "-").categories()[0] == ["-", "B", "None", "b"]


@pytest.mark.parametrize("word", ["NA", "N/A", "null", "Nan"])
def test_a_word_for_missing_is_a_category_among_texts(read, column, labels, word):
    assert labels(column(word, "EU", "?", "#N/A")) == [word, "EU", None, None]
    assert labels(column(word, word)) == [word, word]
    assert labels(column(word, "EU", missing=[word])) == [None, "EU"]
    for value in ("5", "yes", "31 Jan 2024"):
        assert labels(column(word, value)) == [None, value]
    table = read(f"region,n\n{word},1\nEU,5\n")
    table.column("region").categories()
    assert f"give --missing '{word}'" in table.notes[0]
    with pytest.raises(TableError, match=f"row 2.*'{word}' could be text or a missing value"):
        column(word, "good", "bad").decisions("good")


def test_the_missing_option_names_other_markers(column):
    values = column("5", "-", "None", "-99", missing=["-", "none", "-99"]).numbers()
    np.testing.assert_equal(values, [5, np.nan, np.nan, np.nan])
    with pytest.raises(TableError, match="'4O' is not a number"):
        column("NA", "4O").numbers()


@pytest.mark.parametrize(
    "pair", ["yes no", "YES n", "+ -", f"+ {MINUS}", "True FALSE", "t f", "1 0", "1,0 0,0"]
)
def test_decisions(column, pair):
    np.testing.assert_equal(column(*pair.split(), "?").decisions(), [1, 0, np.nan])


def test_positive_names_the_value_that_means_yes(column):
    assert column(">50K", "<=50K", ">50k").decisions(">50K").tolist() == [1, 0, 1]
    assert column("yes", "No").decisions("no").tolist() == [0, 1]
    assert column("no", "no").decisions("yes").tolist() == [0, 0]
    assert column("Low", "High", "low", "Mid").decisions("Low").tolist() == [1, 0, 1, 0]
    assert column("TRUE", "false", "Yes").numbers().tolist() == [1, 0, 1]
    assert column("1", "2,0").decisions("2").tolist() == [0, 1]


@pytest.mark.parametrize(
    ("cells", "positive", "message"),
    [
        (["yes", "maybe"], None, "row 3, column 'x', 'maybe' is not yes/no.*--positive"),
        (["1", "2"], None, "row 3, column 'x', '2' is not yes/no"),
        (["yes", "-", "no"], None, "row 3, column 'x', '-' could mean no or unknown"),
        (["good", "bad"], "fine", "never has 'fine'.*'bad', 'good'"),
    ],
)
def test_unclear_decisions_are_refused(column, cells, positive, message):
    with pytest.raises(TableError, match=message):
        column(*cells).decisions(positive)
