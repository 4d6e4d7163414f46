"""Bins for numbers and dates. Their edges are published, so they depend on no decision."""

from collections.abc import Callable, Sequence
from decimal import ROUND_FLOOR, Decimal
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from fedmeta.core.arrays import Indices
from fedmeta.transparency.inputs import Reals

# How far an edge may move from its quantile to be round, as a share of a bin's people.
_LEEWAY = 0.15
_YEAR = 10**8  # in a date's digits


class Date(float):
    """An edge that was given as a date, as the number YYYYMMDDhhmm."""


def even_edges(values: Reals, mass: Reals, bins: int) -> list[float]:
    """Return round edges that give about equal masses. Ties can leave fewer bins than asked.

    An exact quantile would be some person's own value.
    """
    distinct, codes = np.unique(values, return_inverse=True)
    below = np.cumsum(np.bincount(codes, mass))[:-1] / mass.sum()  # at each gap between values
    edges = set()
    for number in range(1, bins if len(below) else 0):
        first, last = (abs(below - (number + by) / bins).argmin() for by in (-_LEEWAY, _LEEWAY))
        edges.add(_roundest(float(distinct[first]), float(distinct[last + 1])))
    return sorted(edges)


def _roundest(low: float, high: float) -> float:
    """Return a number with the fewest digits, above `low` and at most `high`."""
    top, start = Decimal(repr(high)), Decimal(max(-low, high)).adjusted() + 1
    for exponent in range(start, start - 16, -1):
        candidate = float(top.quantize(Decimal(1).scaleb(exponent), ROUND_FLOOR))
        if candidate > low:
            return candidate + 0.0
    return high


def binned(
    values: Reals, edges: Sequence[float], name: Callable[[float], str]
) -> tuple[list[str], Indices]:
    """Return labels and codes, with -1 for NaN. The outer bins are open, to hide the extremes."""
    names = list(map(name, edges))
    inner = [f"{low} to < {high}" for low, high in pairwise(names)]
    labels = [f"< {names[0]}", *inner, f">= {names[-1]}"] if names else ["any"]
    return labels, np.where(np.isnan(values), -1, np.searchsorted(edges, values, side="right"))


def number_name(edge: float) -> str:
    return repr(float(edge)).removesuffix(".0")


def digits_of(times: NDArray[np.datetime64]) -> Reals:
    """Write times as the numbers YYYYMMDDhhmm. A round one then starts a year, a month or a day."""
    year, month, day, hour = (times.astype(f"datetime64[{unit}]") for unit in "YMDh")
    parts = [month - year, day - month, hour - day, times - hour]
    digits = year.astype(np.float64) + 1970
    for part, first in zip(parts, (1, 1, 0, 0), strict=True):
        digits = 100 * digits + part.astype(np.float64) + first
    return np.where(np.isnat(times), np.nan, digits)


def as_digits(edge: float) -> float:
    """Take an edge that a user gave as a plain number for a year."""
    return edge * _YEAR if edge < 10_000 else edge


def date_name(edge: float) -> str:
    year, rest = divmod(int(edge), _YEAR)
    month, day, hour, minute = (rest // 100**place % 100 for place in (3, 2, 1, 0))
    clock = f" {hour:02}:{minute:02}" if hour or minute else ""
    return f"{year:04}-{max(month, 1):02}-{max(day, 1):02}{clock}"
