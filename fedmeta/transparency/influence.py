"""Quantitative input influence (QII)."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedmeta.core import series
from fedmeta.transparency.inputs import (
    Groups,
    Reals,
    TransparencyError,
    checked_mass,
    checked_numbers,
)

MOST_PAIRS = 100_000_000
_BATCH = 100_000


def qii(
    model: Callable[[NDArray[Any]], ArrayLike],
    rows: ArrayLike,
    *,
    columns: Sequence[int],
    subset: ArrayLike | None = None,
    mass: ArrayLike | None = None,
) -> float:
    """Return the joint influence of some columns on a subset's rate of the positive outcome.

    That is the subset's rate, less its rate once those columns are redrawn together from the
    whole table. It is exact: every row is paired with every draw.

    Args:
        model: Takes (n, attributes) rows and returns their n rates, from 0 to 1.
        rows: The whole table, as (rows, attributes). Use `dtype=object` for mixed types.
        columns: The positions of the attributes to redraw.
        subset: True for each row of the subset. Default: all rows.
        mass: The people in each row. Default: one.

    Example:
        >>> qii(lambda x: x[:, 0], [[1, 5], [0, 5]], columns=[0], subset=[True, False])
        0.5
    """
    rows, subset, mass = series.aligned(rows, subset, mass)
    table = _checked_table(rows, columns)
    masses = checked_mass(mass, len(table))
    masses = masses / masses.max()
    inside = np.ones(len(table), bool) if subset is None else np.asarray(series.as_mask(subset))
    if inside.dtype != bool or inside.shape != masses.shape or not masses[inside].any():
        raise TransparencyError("subset must be True or False for each row, and hold some mass.")

    def rates(batch: NDArray[Any]) -> Reals:
        answer = checked_numbers(model(batch), "model(rows)", 1)
        if answer.shape != (len(batch),):
            raise TransparencyError("model must return one rate for each row that it is given.")
        return answer

    redrawn = np.isin(np.arange(table.shape[1]), columns)
    people, weights = _distinct(table[inside], masses[inside], ~redrawn)
    draws, chances = _distinct(table, masses, redrawn)
    if (pairs := len(people) * len(draws)) > MOST_PAIRS:
        raise TransparencyError(
            f"The exact influence needs {pairs:,} evaluations, and the limit is {MOST_PAIRS:,}. "
            "Bin the columns, or pass a sample of the rows."
        )
    intervened = 0.0
    for start in range(0, pairs, _BATCH):
        person, draw = np.divmod(np.arange(start, min(start + _BATCH, pairs)), len(draws))
        batch = np.where(redrawn, draws[draw], people[person])
        intervened += float(rates(batch) @ (weights[person] * chances[draw]))
    return float(np.average(rates(table[inside]), weights=masses[inside])) - intervened


def _checked_table(rows: ArrayLike, columns: Sequence[int]) -> NDArray[Any]:
    shape = np.asarray(rows, object).shape if isinstance(rows, list) else np.shape(rows)
    if len(shape) != 2 or 0 in shape:
        raise TransparencyError("rows must be a table: one or more rows of equal length.")
    if not len(columns) or not all(each in range(shape[1]) for each in columns):
        raise TransparencyError(f"columns must list positions from 0 to {shape[1] - 1}.")
    return np.asarray(rows)


def _distinct(
    table: NDArray[Any], mass: Reals, columns: NDArray[np.bool_]
) -> tuple[NDArray[Any], Reals]:
    """Return one row for each distinct value of the columns, and each one's share of the mass."""
    seen: dict[tuple[Any, ...], int] = {}
    codes = [seen.setdefault(tuple(row), len(seen)) for row in table[:, columns].tolist()]
    alike = Groups(np.array(codes), len(seen))
    return table[alike.members()], alike.sum(mass) / mass.sum()
