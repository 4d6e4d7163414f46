"""Dates with a time of day, as people write them. The clock is read as written, in local time."""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import compress

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedmeta.tables.errors import TableError, quoted

_PARTS = (
    r"(?i)^(?P<date>[^:]{6,30}?)(?:(?:,? +|T)(?P<clock>\d\d?:\d\d)(?::[0-6]\d(?:[.,]\d+)?)?"
    r"\s?(?P<half>[AP]M)? ?(?P<zone>Z|UTC|GMT|[-+]\d\d(?::?\d\d)?)?)?$"
)
# The formats are listed because a guessing parser swaps the day and the month from row to row.
_UNAMBIGUOUS = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y"),
    *("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y"),
)
ORDERS = {"day-first": ("%d/%m/%Y", "%d-%m-%Y"), "month-first": ("%m/%d/%Y", "%m-%d-%Y")}
_SHORT_YEAR = re.compile(r"^(\d\d?/\d\d?/|\d\d?\.\d\d?\.|\d\d?-[A-Za-z]{3}-)(\d\d)(?!\d)")
_RECENT = 1969  # the century of logged times, as in POSIX

First = Callable[[Iterable[str]], str]  # names the first cell that has one of the texts
Note = Callable[[str], None]
Times = NDArray[np.datetime64]


def each_alone(texts: Sequence[str], order: str | None, century: int | None = None) -> Times:
    """Convert each cell by the first format that fits it, with NaT if none does."""
    parts = _parts(texts, century)
    days = np.full(len(texts), np.datetime64("NaT", "m"))
    codes, dates = pd.factorize(parts["date"], use_na_sentinel=False)
    for form in (*_UNAMBIGUOUS, *ORDERS.get(order or "", ())):
        days = np.where(np.isnat(days), _parse(dates, form)[codes], days)
    minutes: Times = days + _clocks(parts)
    return minutes


def checked_alone(
    texts: Sequence[str],
    order: str | None,
    century: int | None,
    first: First,
    note: Note,
    strict: bool,
) -> Times:
    """Like `each_alone`, but refuse a cell that needs `order`, and if `strict` any other text."""
    _check_order(order)
    minutes = each_alone(texts, order, century)
    unread = list(compress(texts, np.isnat(minutes)))
    for other in ORDERS if unread else ():
        if slashed := list(compress(unread, ~np.isnat(each_alone(unread, other, century)))):
            fault = f"is not {order}" if order else "has a form that may start with day or month"
            raise TableError(
                f"{first(slashed)} {fault}. Give --dates day-first or --dates month-first."
            )
    if unread and strict:
        raise TableError(f"{first(unread)} is not a date. Write it as in 2024-01-31, or empty it.")
    if century is None:
        refuse_short_years(list(compress(texts, ~np.isnat(minutes))), first)
    _note_zones(_parts(texts, century), first, note)
    return minutes


def minutes_of(
    texts: Sequence[str],
    order: str | None,
    century: int | None,
    first: First,
    note: Note,
    timed: bool = True,
) -> Times:
    """Convert cells that share one date format. If `timed`, they need a time of day."""
    _check_order(order)
    parts = _parts(texts, century)
    forms = [*_UNAMBIGUOUS, *(f for each in ORDERS if order in (None, each) for f in ORDERS[each])]
    codes, dates = pd.factorize(parts["date"], use_na_sentinel=False)
    readings = np.array([_parse(dates, form) for form in forms])
    fits = (~np.isnat(readings)).sum(axis=1)
    days = readings[fits.argmax()]
    minutes: Times = days[codes] + _clocks(parts)
    if (bad := np.isnat(minutes)).any():
        raise TableError(
            f"{first(parts.index[bad])} is not a date{' and time' * timed}"
            f"{' like the others' * any(~bad)}. "
            f"Write the whole column as in 2024-01-31{' 08:15' * timed}."
        )
    if (unclear := (readings[fits == len(dates)] != days).any(axis=0)[codes]).any():
        raise TableError(
            f"{first(parts.index[unclear])} could have the day or the month first. "
            "Give --dates day-first or --dates month-first."
        )
    if timed and texts and parts["clock"].isna().all():
        raise TableError(f"{first(texts)} has no time of day. Write it as in 2024-01-31 08:15.")
    if century is None and not timed:
        refuse_short_years(texts, first)
    _note_zones(parts, first, note)
    return minutes


def refuse_short_years(texts: Sequence[str], first: First) -> None:
    if short := list(filter(_SHORT_YEAR.match, texts)):
        raise TableError(
            f"{first(short)} has a year of two digits, so its century is unclear. Give --century "
            "1900 for 1900 to 1999, 2000 for 2000 to 2099, or any other first year, such as 1930."
        )


def _check_order(order: str | None) -> None:
    if order is not None and order not in ORDERS:
        raise TableError(f"--dates cannot be {quoted(order)}. Give day-first or month-first.")


def _parts(texts: Sequence[str], century: int | None) -> pd.DataFrame:
    """Split each text into its date, clock and zone. A year of two digits is given four."""
    start = century or _RECENT

    def in_full(found: re.Match[str]) -> str:
        return f"{found[1]}{start + (int(found[2]) - start) % 100}"

    whole = [_SHORT_YEAR.sub(in_full, text) for text in texts]
    return pd.Series(whole, list(texts), dtype=object).str.extract(_PARTS)


def _clocks(parts: pd.DataFrame) -> NDArray[np.timedelta64]:
    # Among times, a bare date is how a workbook shows midnight.
    which, clocks = pd.factorize(parts["clock"].fillna("0:00") + parts["half"].fillna(""))
    twelve = _parse(clocks.str.replace("^00?:", "12:", regex=True), "%I:%M%p")
    hours = np.fmin(_parse(clocks, "%H:%M"), twelve) - np.datetime64("1900-01-01")
    return np.asarray(hours[which])


def _note_zones(parts: pd.DataFrame, first: First, note: Note) -> None:
    if len(zoned := parts["zone"].dropna().index):
        note(f"{first(zoned)} has a time zone. Its hour is taken as written, and not converted.")


def _parse(texts: "pd.Index[str]", form: str) -> NDArray[np.datetime64]:
    return pd.to_datetime(texts, format=form, errors="coerce").to_numpy("datetime64[m]")
