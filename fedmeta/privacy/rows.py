"""Matching a table's cells to conditions and categories. No row's result depends on another."""

import math
import operator
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedmeta.core.errors import printable
from fedmeta.privacy.errors import PrivacyError
from fedmeta.tables import Column, Table, TableError
from fedmeta.tables.cells import MINUS_SIGNS, TRUTHS, folded, tidy
from fedmeta.tables.column import outcome

_COMPARISONS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
# The first operator splits, so that `income=>50K` asks for the text `>50K`.
_CONDITION = re.compile(r'\s*(?:"([^"]+)"|([^<>=]+?))\s*(!=|<=|>=|=|<|>)\s*(\S.*?)\s*', re.DOTALL)
_QUOTED = re.compile(
    r"\"([^\"]*)\"|'([^']*)'|[\u201c\u201e\u2018]([^\u201c\u2018]*)[\u201d\u201c\u2019]"
)
_SECOND_TEST = re.compile(r"[^<>=!\s]\s*!?[<>=]")
_SIGNS = "+" + MINUS_SIGNS  # which often mean "unknown"
_UNDECODED = re.compile(r"[\udc80-\udcff]")  # how Python keeps an argument's unknown bytes
_SECONDS = re.compile(r"\d:\d\d:(?!00(?![.,]0*[1-9]))")


def _unquoted(text: str) -> str:
    quoted = _QUOTED.fullmatch(text)
    return "".join(quoted.groups("")).strip() if quoted else text


def _number(text: str) -> float:
    """Return NaN for what is not a finite number."""
    try:
        return number if math.isfinite(number := float(text)) and "_" not in text else math.nan
    except ValueError:
        return math.nan


def _numbers(column: Column) -> NDArray[np.float64]:
    try:
        return column.numbers()
    except TableError as error:
        if column.is_numeric:
            raise
        raise TableError(
            f"{error} To match text, put a condition's value in double quotes, or list a "
            "category that is not a number."
        ) from None


def places(column: Column, wanted: Sequence[str], *, as_text: bool = False) -> NDArray[np.intp]:
    """Return each row's index in `wanted`, or -1. Numbers match by value, and text in any case.

    The request decides which of the two is used. If the column did, one odd cell could change how
    every other row is matched.
    """
    if any(map(_UNDECODED.search, wanted)):
        raise PrivacyError(
            "A value has letters that the terminal's locale cannot decode, so no cell would match "
            "it. Use a UTF-8 locale, or set PYTHONUTF8=1."
        )
    wanted = [folded(_unquoted(tidy(each).strip())) for each in wanted]
    if absent := [each for each in wanted if column.is_marker(each)]:
        raise PrivacyError(
            f"No cell matches '{printable(absent[0])}', since the reader takes that for missing. "
            f"Count all missing cells with --where '{printable(column.name)}=?'. "
            "A histogram has them in its last bin."
        )
    numbers = [_number(each) for each in wanted]
    keys: Sequence[object]
    seen: Sequence[Any]
    if as_text or np.isnan(numbers).any():
        is_flag = column.is_numeric and np.isin(column.numbers()[~column.missing], (0, 1)).all()
        if column.is_numeric and not (is_flag and all(each in TRUTHS for each in wanted)):
            raise PrivacyError(
                f"Column '{printable(column.name)}' holds numbers. Match it with numbers only, "
                f"written with a decimal point, or ask for '{printable(column.name)}=?'."
            )
        labels, codes = column.texts()
        keys, seen = wanted, [folded(each) for each in labels]
        if not as_text:  # some files end each row with a full stop
            matches = {each.rstrip("."): each for each in wanted if each.strip(".")}
            matches |= {each: each for each in wanted}
            seen = [matches.get(each) or matches.get(each.rstrip("."), each) for each in seen]
        truths: dict[object, str] = {TRUTHS[each]: each for each in wanted if each in TRUTHS}
        if truths and not as_text:
            meant = (
                each
                if each in wanted or each in _SIGNS or column.is_marker(each)
                else outcome(each)
                for each in seen
            )
            seen = [truths.get(each, each) for each in meant]
    else:
        values, codes = np.unique(_numbers(column), return_inverse=True)
        keys, seen = numbers, values.tolist()
    index = {key: place for place, key in enumerate(keys)}
    if len(index) < len(wanted):
        raise PrivacyError("Two of the categories are the same. List each once.")
    return np.array([*(index.get(each, -1) for each in seen), -1])[codes]


def _dated(
    column: Column, value: str, order: str | None, *, strict: bool
) -> tuple[NDArray[np.datetime64], np.datetime64] | None:
    """If `value` is a date, return the column and it, in days unless it has a time of day."""
    if not re.search(r"\d.*[-/. ].*\d", value):
        return None
    from fedmeta.tables.times import each_alone, refuse_short_years  # pandas is slow to import

    if np.isnat(limit := each_alone([value], order, column.century)[0]) or _SECONDS.search(value):
        return None
    if column.century is None:
        refuse_short_years([value], lambda _: f"'{printable(value)}'")
    unit = "datetime64[m]" if ":" in value else "datetime64[D]"
    return column.each_time(order, strict=strict).astype(unit), limit.astype(unit)


def meeting(table: Table, condition: str, dates: str | None = None) -> NDArray[np.bool_]:
    """Return the rows that meet a condition such as `age>=65`. A missing cell meets only `=?`."""
    if not (parts := _CONDITION.fullmatch(tidy(condition))):
        raise PrivacyError(
            f"Cannot read the condition '{printable(condition)}'. Write a column, one of "
            "= != < <= > >=, and a value, in quotes for the shell: 'age>=65'."
        )
    column, sign, value = table.column(parts[1] or parts[2]), parts[3], parts[4]
    quoted = (text := _unquoted(value)) != value
    if not quoted and _SECOND_TEST.search(value):
        raise PrivacyError(
            f"'{printable(condition)}' looks like several conditions. Give each its own --where, "
            "which means 'and'. If it is one value, put the value in double quotes."
        )
    if sign in _COMPARISONS:
        if not math.isnan(limit := _number(value)):
            return np.asarray(_COMPARISONS[sign](column.numbers(), limit))
        if (dated := _dated(column, text, dates, strict=True)) is None:
            raise PrivacyError(
                f"In '{printable(condition)}', {sign} needs a number after it, or a date such as "
                "2024-01-31 or 2024-01-31 08:15. One with slashes needs --dates."
            )
        return np.asarray(_COMPARISONS[sign](*dated))
    if value.startswith("="):
        raise PrivacyError(f"In '{printable(condition)}', write {sign} with no further = sign.")
    if not quoted and (value[0] == '"' or value[0] == value[-1] == "'"):
        raise PrivacyError(
            f"In '{printable(condition)}', the quotes do not enclose one value. Write one value, "
            "in double quotes or in none."
        )
    if text == "?":
        return column.surely_missing() if sign == "=" else ~column.surely_missing()
    equal = places(column, [value], as_text=quoted) == 0
    if not quoted and math.isnan(_number(value)):
        dated = _dated(column, value, dates, strict=False)
        equal = equal if dated is None else operator.eq(*dated)
    return np.asarray(equal if sign == "=" else ~equal & ~column.surely_missing())
