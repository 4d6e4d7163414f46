"""What `fedmeta release table` and `trips` make of their columns and options."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedmeta.core.errors import FedmetaError
from fedmeta.tables import Column, Table, TableError, numbers
from fedmeta.tables.cells import folded
from fedmeta.tables.errors import listed, quoted

_MOSTLY = 0.8


def labels(column: Column) -> NDArray[Any]:
    names, codes = column.categories()
    return np.array([*names, None], object)[codes]


def values(column: Column, categorical: bool) -> NDArray[Any]:
    """Return a column's numbers, or else its labels."""
    if categorical:
        return labels(column)
    if column.is_numeric:
        found = column.numbers()
        # As a number, 02134 would lose its zero and a long account number its last digits.
        names = column.categories()[0] if (found[~column.missing] % 1 == 0).all() else []
        is_code = any(n.isdigit() and (len(n) > 15 or (n[0] == "0" and len(n) > 1)) for n in names)
        return labels(column) if is_code else found
    names = column.categories()[0]
    # Accountants write -5 as (5) or 5-, which must not turn amounts into categories.
    if sum(numbers.is_number(name.strip("()- ")) for name in names) > _MOSTLY * len(names):
        try:
            column.numbers()
        except TableError as error:
            raise TableError(f"{error} If these are codes, give --categorical.") from None
    return labels(column)


def tell_how_read(table: Table, real: Mapping[str, NDArray[Any]]) -> None:
    if left := [name for name in table.names if name not in real]:
        table.on_note(f"Left out: {listed(left, 20)}.")
    if coded := [name for name, column in real.items() if column.dtype == object]:
        table.on_note(f"Read as categories: {listed(coded, 20)}.")
    for column in map(table.column, coded):
        column.note_lookalikes(column.categories()[0])


def selected(table: Table, option: str) -> NDArray[np.bool_]:
    """Read `--where COLUMN` or `--where COLUMN=VALUE`."""
    name, has_value, wanted = option.partition("=")
    column = table.column(name)
    if not has_value:
        if column.missing.any():
            raise TableError(
                f"In {column.place(int(column.missing.argmax()))}, the cell is empty, so it is "
                "unclear whether to replace that row. Write yes or no."
            )
        try:
            return np.asarray(column.decisions() == 1)
        except TableError:
            raise TableError(
                f"Column {quoted(column.name)} is not all yes and no. Give --where COLUMN=VALUE."
            ) from None
    names, codes = column.categories()
    if not (found := [i for i, each in enumerate(names) if folded(each) == folded(wanted)]):
        raise TableError(
            f"Column {quoted(column.name)} never has {quoted(wanted)}. It has {listed(names)}."
        )
    return np.isin(codes, found)


def tolerances(table: Table, options: Sequence[str]) -> dict[str, float]:
    found = {}
    for option in options:
        name, _, text = option.rpartition("=")
        try:
            width = float(text)
        except ValueError:
            width = math.nan
        if not name or math.isnan(width):
            raise FedmetaError(
                f"Cannot use --tolerance {quoted(option)}. Give a column and a number, as in age=2."
            )
        found[table.column(name).name] = width
    return found
