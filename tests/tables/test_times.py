from datetime import datetime

import pytest

from fedmeta.tables import TableError

MOMENTS = [datetime(2024, 1, 31, 0, 5), datetime(2024, 2, 3, 12, 30), datetime(2024, 2, 4, 23, 59)]


@pytest.fixture
def times(read):
    def times(cells, order=None, notes=None):
        table = read("id;when\n" + "".join(f"{n * n};{cell}\n" for n, cell in enumerate(cells)))
        table.on_note = ([] if notes is None else notes).append
        return table.column("when").times(order).tolist()

    return times


@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%d %H:%M",
        "%Y-%m-%dT%H:%M:07.250",
        "%Y/%m/%d %H:%M:%S",
        "%d/%m/%Y %H:%M",
        "%m/%d/%y %I:%M %p",
        "%d.%m.%Y, %H:%M",
        "%d %b %Y %H:%M",
        "%B %d, %Y %I:%M:%S%p",
    ],
)
def test_each_spelling_gives_the_same_times(times, form):
    assert times([*(f"{each:{form}}" for each in MOMENTS), "?"]) == [*MOMENTS, None]


def test_a_zone_is_noted_and_the_local_hour_kept(times):
    notes = []
    assert times([f"{each:%FT%R}-07:00" for each in MOMENTS], notes=notes) == MOMENTS
    assert "not converted" in notes[0]


def test_an_unclear_order_needs_the_option(times):
    cells = ["1/1/2024 8:00", "1/2/2024 9:00"]
    with pytest.raises(TableError, match=r"row 3.*--dates day-first"):
        times(cells)
    assert times(cells, "day-first")[1] == datetime(2024, 2, 1, 9)
    assert times(cells, "month-first")[1] == datetime(2024, 1, 2, 9)


def test_a_workbooks_times_are_read_with_midnight_among_them(read, workbook):
    moments = [*MOMENTS, datetime(2024, 2, 5)]
    table = read(workbook(trips=[["id", "when"], *(["a", each] for each in moments)]))
    assert table.column("when").times(None).tolist() == moments


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["2024-01-31 08:00", "2024-02-30 08:00"], "row 3.*like the others"),
        (["2024-01-31 08:00", "2024-01-31 25:00"], "row 3"),
        (["31/01/2024 08:00", "30/01/2024 08:00", "01/31/2024 08:00"], "row 4"),
        (["45322.34", "45323.5"], "row 2.*not a date"),
        (["08:00", "09:00"], "not a date"),
        (["2024-01-31", "2024-02-01"], "no time of day"),
    ],
)
def test_what_is_not_a_time_is_refused_with_its_row(times, cells, message):
    with pytest.raises(TableError, match=message):
        times(cells)


@pytest.mark.parametrize(
    "cells", [["15/06/40", "15/06/29"], ["15.06.40", "15.06.29"], ["15-Jun-40", "15-Jun-29"]]
)
def test_a_date_with_a_year_of_two_digits_needs_its_century(read, cells):
    def years(**options):
        column = read("id;born\n" + "".join(f"k;{each}\n" for each in cells), **options)
        return [each.year for each in column.column("born").times(None, timed=False).tolist()]

    with pytest.raises(TableError, match=r"row 2.*--century"):
        years()
    assert years(century=1900) == [1940, 1929]
    assert years(century=1930) == [1940, 2029]
