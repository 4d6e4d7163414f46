"""Dates with a time of day, as people write them. The clock is read as written, in local time."""

from collections.abc import Callable, Iterable, Sequence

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
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d.%m.%y"),
    *("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%B %d, %Y"),
)
ORDERS = {
    "day-first": ("%d/%m/%Y", "%d/%m/%y", "%d-%m-%Y"),
    "month-first": ("%m/%d/%Y", "%m/%d/%y", "%m-%d-%Y"),
}


def minutes_of(
    texts: Sequence[str],
    order: str | None,
    first: Callable[[Iterable[str]], str],
    note: Callable[[str], None],
) -> NDArray[np.datetime64]:
    """Convert cells that share one date format. `first` names a faulty one for a message."""
    if order is not None and order not in ORDERS:
        raise TableError(f"--dates cannot be {quoted(order)}. Give day-first or month-first.")
    parts = pd.Series(list(texts), list(texts), dtype=object).str.extract(_PARTS)
    forms = [*_UNAMBIGUOUS, *(f for each in ORDERS if order in (None, each) for f in ORDERS[each])]
    codes, dates = pd.factorize(parts["date"], use_na_sentinel=False)
    readings = np.array([_parse(dates, form) for form in forms])
    fits = (~np.isnat(readings)).sum(axis=1)
    days = readings[fits.argmax()]
    # Among times, a bare date is how a workbook shows midnight.
    which, clocks = pd.factorize(parts["clock"].fillna("0:00") + parts["half"].fillna(""))
    twelve = _parse(clocks.str.replace("^00?:", "12:", regex=True), "%I:%M%p")
    hours = np.fmin(_parse(clocks, "%H:%M"), twelve) - np.datetime64("1900-01-01")
    minutes: NDArray[np.datetime64] = days[codes] + hours[which]
    if (bad := np.isnat(minutes)).any():
        raise TableError(
            f"{first(parts.index[bad])} is not a date and time{' like the others' * any(~bad)}. "
            "Write the whole column as in 2024-01-31 08:15."
        )
    if (unclear := (readings[fits == len(dates)] != days).any(axis=0)[codes]).any():
        raise TableError(
            f"{first(parts.index[unclear])} could have the day or the month first. "
            "Give --dates day-first or --dates month-first."
        )
    if texts and parts["clock"].isna().all():
        raise TableError(f"{first(texts)} has no time of day. Write it as in 2024-01-31 08:15.")
    if len(zoned := parts["zone"].dropna().index):
        note(f"{first(zoned)} has a time zone. Its hour is taken as written, and not converted.")
    return minutes


def _parse(texts: "pd.Index[str]", form: str) -> NDArray[np.datetime64]:
    return pd.to_datetime(texts, format=form, errors="coerce").to_numpy("datetime64[m]")
