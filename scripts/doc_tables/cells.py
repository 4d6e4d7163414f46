"""How a measure is written in a table's cell."""

from collections.abc import Iterator
from statistics import fmean

from .runs import Json

Rows = Iterator[list[str]]  # the first is the header

SUCCESS, ACCURACY = "backdoor_heldout", "accuracy"


def plain(row: Json, measure: str = SUCCESS) -> str:
    return f"{100 * row[measure]:.1f}"


def ranged(row: Json, measure: str = SUCCESS) -> str:
    low, high = (100 * end for end in row[f"{measure}_interval"])
    digits = int(measure == ACCURACY)
    return f"{plain(row, measure)} ({low:.{digits}f}-{high:.{digits}f})"


def mean(shares: list[float]) -> str:
    return f"{100 * fmean(shares):.1f}"


def spread(shares: list[float]) -> str:
    ends = f" ({100 * min(shares):.1f} to {100 * max(shares):.1f})" if shares[1:] else ""
    return mean(shares) + ends


def gap(ours: list[float], theirs: list[float]) -> str:
    gaps = [100 * (a - b) for a, b in zip(ours, theirs, strict=True)]
    ends = f" ({min(gaps):+z.1f} to {max(gaps):+z.1f})" if gaps[1:] else ""
    return f"{fmean(gaps):+z.1f}{ends}"
