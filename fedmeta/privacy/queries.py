"""Statistics over a column, checked and ready to be charged to a ledger.

A row is one person. Neighbouring data sets differ by replacing one row, so the number of rows is
public. Bounds, edges and categories must be chosen without looking at the data. Each noisy value is
clipped to what is possible, which only lessens its error.

None, NaN and `pd.NA` are missing values. A statistic is of the values that are present, and whether
a row has one is as private as the value itself.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedmeta.privacy import bins, checks
from fedmeta.privacy.categorical import Exponential
from fedmeta.privacy.errors import PrivacyError
from fedmeta.privacy.prepared import ADDITIVE, Query, Terms, add_noise, in_units
from fedmeta.privacy.rational import intended, nearest
from fedmeta.privacy.smooth import SmoothMedian
from fedmeta.privacy.values import Floats, column

__all__ = ["MECHANISMS", "Query", "count", "histogram", "maximum", "mean", "median"]

MECHANISMS = {
    "count": ADDITIVE,
    "mean": ADDITIVE,
    "histogram": ADDITIVE,
    "maximum": ("exponential", *ADDITIVE),
    "median": ("exponential", "smooth"),
}
"""The names that each query takes as its `mechanism`."""

_FINE_STEPS, _CANDIDATE_STEPS = 2**32, 10_000
# How much wider the 95% margin of two noises' sum is than that of one. For Laplace noise of scale
# 1 these margins are ln 20 and the root of (1 + x/2)·exp(-x) = 0.05.
_WIDENING = {"laplace": 1.373, "geometric": 1.373, "gaussian": math.sqrt(2)}


class _Lattice:
    """Evenly spaced public points between the bounds. Each row is rounded to its nearest one."""

    def __init__(self, bounds: tuple[float, float], steps: int) -> None:
        self.bounds, self.steps = checks.bounds(bounds), steps
        self._lower, upper = map(intended, self.bounds)
        self.step = (upper - self._lower) / steps

    def indices(self, values: Floats) -> NDArray[np.int64]:
        lower, upper = self.bounds
        shares = (np.clip(values, lower, upper) - lower) / (upper - lower)
        return np.asarray(np.rint(shares * self.steps), dtype=np.int64)

    def point(self, index: Fraction) -> float:
        return nearest(self._lower + min(max(index, Fraction(0)), Fraction(self.steps)) * self.step)

    def facts(self, query: str, rows: int) -> dict[str, Any]:
        return {"query": query, "rows": rows, "bounds": list(self.bounds)}


def _clip(counts: list[float], rows: int) -> list[float]:
    return [type(each)(min(max(0, each), rows)) for each in counts]


def count(
    flags: ArrayLike, *, epsilon: float, mechanism: str = "geometric", delta: float = 0.0
) -> Query:
    """Prepare the number of rows whose flag is true, or 1. A missing flag is false.

    Example:
        >>> queries.count(ages >= 65, epsilon=0.5).answer()["value"]
    """
    terms, ones = Terms(mechanism, epsilon, delta), column("flags", flags, nan=True)
    ones = np.where(np.isnan(ones), 0, ones)
    if not np.isin(ones, (0, 1)).all():
        raise PrivacyError("flags must hold only True and False, or 1 and 0.")
    rows = len(ones)
    return terms.on_integers(
        [int(ones.sum())], lambda noisy: _clip(noisy, rows)[0], reach=1, query="count", rows=rows
    )


def mean(
    values: ArrayLike,
    *,
    bounds: tuple[float, float],
    epsilon: float,
    mechanism: str = "laplace",
    delta: float = 0.0,
    complete: bool = False,
) -> Query:
    """Prepare the mean of the values that are present, each clipped to public bounds.

    It is a noisy sum over a noisy count, which the answer gives as `present`. The answer's `margin`
    covers both noises. Each value is rounded to one of 2^32 steps between the bounds, and the steps
    are summed exactly.

    Example:
        >>> queries.mean(ages, bounds=(0, 100), epsilon=0.5).answer()["value"]

    Args:
        values: One for each row.
        bounds: The lowest and the highest value that counts.
        epsilon: For the sum and the count together.
        mechanism: One of `MECHANISMS["mean"]`.
        delta: For "gaussian" only.
        complete: It is public that no value can be missing. The sum is then divided by the number
            of rows, which gives a narrower margin, and a missing value is refused.
    """
    terms, lattice = Terms(mechanism, epsilon, delta), _Lattice(bounds, _FINE_STEPS)
    data = column("values", values, nan=not complete)
    indices = lattice.indices(data[~np.isnan(data)])
    total = int(indices.sum(dtype=object))
    if complete:
        return _with_noise("mean", terms, lattice, total, rows=len(data), divisor=len(data))
    return _sum_over_count(terms, lattice, total, present=len(indices), rows=len(data))


def histogram(
    values: ArrayLike | Sequence[object],
    *,
    edges: ArrayLike | None = None,
    categories: Sequence[str | int] | None = None,
    rest: bool = False,
    epsilon: float,
    mechanism: str = "geometric",
    delta: float = 0.0,
) -> Query:
    """Prepare a count for each public bin. Replacing a row moves two of them by 1.

    The answer's `value` is a list, and its `expected_error` and `margin` are for each count.

    Example:
        >>> queries.histogram(ages, edges=[0, 18, 65, 120], epsilon=0.5).answer()["value"]

    Args:
        values: One for each row.
        edges: Rising numbers. A bin holds its lower edge, the last one its upper edge too, and the
            end bins take the values beyond them.
        categories: In place of `edges`, the texts or integers to count.
        rest: Add a last count for what is missing or in no category. Otherwise a missing value is
            in no bin, and a value in no category is refused.
        epsilon: For the whole histogram.
        mechanism: One of `MECHANISMS["histogram"]`.
        delta: For "gaussian" only.
    """
    terms = Terms(mechanism, epsilon, delta)
    counts, facts = bins.tally(values, edges=edges, categories=categories, rest=bool(rest))
    rows, facts = facts["rows"], {"query": "histogram", **facts}
    return terms.on_integers(counts, lambda noisy: _clip(noisy, rows), reach=1, moved=2, **facts)


def maximum(
    values: ArrayLike,
    *,
    bounds: tuple[float, float],
    epsilon: float,
    mechanism: str = "exponential",
    delta: float = 0.0,
) -> Query:
    """Prepare the largest of values clipped to public bounds.

    One row can decide a maximum, so no private answer is sharp. "exponential" lands about evenly
    between the few highest rows and the upper bound. Additive noise has the bounds' width over ε.

    Example:
        >>> queries.maximum(ages, bounds=(0, 100), epsilon=1).answer()["value"]
    """
    terms = Terms(mechanism, epsilon, delta, MECHANISMS["maximum"])
    lattice, data = _Lattice(bounds, _FINE_STEPS), column("values", values, nan=True)
    data = np.fmax(data, lattice.bounds[0])  # at the lower bound, a missing value changes nothing
    if mechanism == "exponential":
        return _by_rank("maximum", terms, data, bounds)
    largest = int(lattice.indices(data).max())
    return _with_noise("maximum", terms, lattice, largest, rows=len(data), divisor=1)


def median(
    values: ArrayLike,
    *,
    bounds: tuple[float, float],
    epsilon: float,
    mechanism: str = "exponential",
    delta: float = 0.0,
) -> Query:
    """Prepare the lower median of values clipped to public bounds.

    "exponential" chooses among 10,001 even points between the bounds. "smooth" is `SmoothMedian`,
    which is not hardened. The error of either depends on the data, so the answer gives none.

    Example:
        >>> queries.median(ages, bounds=(0, 100), epsilon=0.5).answer()["value"]
    """
    terms = Terms(mechanism, epsilon, delta, MECHANISMS["median"])
    data = _balanced(column("values", values, nan=True), checks.bounds(bounds))
    if mechanism == "exponential":
        return _by_rank("median", terms, data, bounds)
    smooth = SmoothMedian(epsilon=epsilon, bounds=bounds, delta=delta)
    facts = {"query": "median", "rows": len(data), "bounds": list(smooth.bounds)}
    return terms.query(lambda: {"value": smooth.release(data)}, hardened=smooth.hardened, **facts)


def _balanced(values: Floats, bounds: tuple[float, float]) -> Floats:
    """Put half of the missing values at each bound, so that the lower median stays where it is.

    One more missing value adds one to a single bound, so neighbours still differ in one value.
    """
    present = values[~np.isnan(values)]
    missing = len(values) - len(present)
    low = (missing + len(values) % 2) // 2
    return np.concatenate([present, np.repeat(bounds, [low, missing - low])])


def _with_noise(
    query: str, terms: Terms, lattice: _Lattice, total: int, *, rows: int, divisor: int
) -> Query:
    """Add noise to a sum of lattice indices, or to the largest one. `divisor` is public."""
    return terms.on_integers(
        [total],
        lambda noisy: lattice.point(Fraction(noisy[0]) / divisor),
        reach=lattice.steps,
        unit=lattice.step / divisor,
        **lattice.facts(query, rows),
    )


def _sum_over_count(
    terms: Terms, lattice: _Lattice, total: int, *, present: int, rows: int
) -> Query:
    """Divide the noisy sum of the values' distances from the bounds' middle by their noisy count.

    A changed value moves that sum by up to the bounds' width. A value that goes missing moves it by
    up to half the width, and the count, in which a row weighs half the width, by the other half. So
    the pair has the sensitivity of the sum alone, and the count costs no further ε.

    The error is (Z₁ - t·Z₂) over the noisy count, where the Zs are the two noises and |t| ≤ 1 says
    how far the mean is from the middle. The margin is for the worst case, |t| = 1.
    """
    half = lattice.steps // 2
    if terms.mechanism == "staircase":
        # Even a small shift costs a staircase its whole ε, so each total gets half of ε.
        noise, weight = terms.noise(lattice.steps, moved=2), lattice.steps
        margin = 1.5 * noise.margin(0.975)  # here |t| ≤ 1/2, and each noise may miss 2.5%
    else:
        noise, weight = terms.noise(lattice.steps), half
        margin = _WIDENING[terms.mechanism] * noise.margin()

    def draw() -> dict[str, Any]:
        noisy_sum, noisy_count = add_noise(noise, [total - present * half, present * weight])
        count = min(max(Fraction(noisy_count) / weight, Fraction(1)), Fraction(rows))
        offset = Fraction(noisy_sum) / count
        t = min(abs(offset), Fraction(half)) / weight
        may_be_empty = noisy_count <= max(noise.margin(), weight / 2)
        sizes = in_units(
            lattice.step / count,
            sensitivity=lattice.steps,
            expected_error=noise.expected_loss * math.hypot(1, t),
            margin=max(margin, float(count * lattice.steps)) if may_be_empty else margin,
        )
        return {"value": lattice.point(half + offset), "present": float(count), **sizes}

    return terms.query(draw, **lattice.facts("mean", rows), **terms.risk(2))


def _by_rank(query: str, terms: Terms, values: Floats, bounds: tuple[float, float]) -> Query:
    """Score each point by how many rows must be replaced to make it the true answer."""
    lattice = _Lattice(bounds, _CANDIDATE_STEPS)
    counts = np.bincount(lattice.indices(values), minlength=lattice.steps + 1)
    up_to, rows = np.cumsum(counts), int(counts.sum())
    rank = rows if query == "maximum" else (rows + 1) // 2
    scores = -np.maximum(0, np.maximum(rank - up_to, up_to - counts - (rank - 1)))
    chooser = Exponential(epsilon=terms.epsilon, sensitivity=1)
    return terms.query(
        lambda: {"value": lattice.point(Fraction(chooser.select(scores)))},
        sensitivity=1.0,
        resolution=nearest(lattice.step),
        **lattice.facts(query, rows),
    )
