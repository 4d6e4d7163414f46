"""The classical measures of a table: k-anonymity, l-diversity and t-closeness."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fedmeta.core import series
from fedmeta.core.arrays import Indices
from fedmeta.transparency.inputs import Groups, Reals, TransparencyError, checked_mass, ratio


@dataclass(frozen=True)
class Anonymity:
    """Each measure for its own worst group.

    Attributes:
        k: The least mass of a group.
        distinct_l: The fewest sensitive values in a group.
        entropy_l: The least exponential of a group's entropy.
        recursive_c: Recursive (c, l)-diversity holds for every c above this. It is infinite
            when some group has fewer than l values.
        confidence: The largest share of one value in a group.
        t: The greatest earth mover's distance from a group's shares to the whole table's.
    """

    k: float
    distinct_l: int
    entropy_l: float
    recursive_c: float
    confidence: float
    t: float


def measure_anonymity(
    sensitive: ArrayLike,
    *,
    groups: ArrayLike | None,
    mass: ArrayLike | None = None,
    ordered: bool = False,
    recursive_l: int = 2,
) -> Anonymity:
    """Measure how well a table's groups hide a sensitive attribute.

    Args:
        sensitive: Each row's sensitive value.
        groups: A label for each row, equal where the quasi-identifiers are.
        mass: The people in each row. Default: one.
        ordered: Whether the values lie on a scale, evenly spaced in their sorted order.
            Otherwise all are equally far apart. This affects only `t`.
        recursive_l: The l of recursive (c, l)-diversity.

    Example:
        >>> measure_anonymity(["flu", "flu", "flu", "gout"], groups=[1, 1, 2, 2]).t
        0.25
    """
    if not isinstance(recursive_l, int | np.integer) or recursive_l < 1:
        raise TransparencyError("recursive_l must be a whole number of at least 1.")
    sensitive, groups, mass = series.aligned(sensitive, groups, mass)
    size = np.size(np.asarray(sensitive, object))
    if size == 0:
        raise TransparencyError("sensitive must hold a value for each row.")
    masses = checked_mass(mass, size)
    present = masses > 0
    values = Groups.of(sensitive, size, "sensitive").only(present)
    rows, masses = Groups.of(groups, size).only(present), masses[present]

    # A cell is one value in one group. Cells are sorted by group, then by value.
    cells = rows.split_by(values)
    by_group = Groups(rows.codes[cells.members()], rows.count)
    value, sizes = values.codes[cells.members()], rows.sum(masses)
    shares, whole = cells.sum(masses) / sizes[by_group.codes], values.sum(masses) / masses.sum()

    counts = by_group.sizes()
    starts = (np.cumsum(counts) - counts)[by_group.codes]
    rank = np.arange(cells.count) - starts
    descending = shares[np.lexsort((-shares, by_group.codes))]
    largest, tail = by_group.max(shares), by_group.sum(descending * (rank >= recursive_l - 1))
    if ordered:
        distances = _ordered_distances(shares, value, whole, by_group, starts)
    else:
        distances = by_group.sum(np.maximum(shares - whole[value], 0))
    logarithms = np.log(shares, out=np.zeros_like(shares), where=shares > 0)
    return Anonymity(
        k=float(sizes.min()),
        distinct_l=int(counts.min()),
        entropy_l=float(np.exp(-by_group.sum(shares * logarithms).max())),
        recursive_c=float(ratio(largest, tail, np.inf).max()),
        confidence=float(largest.max()),
        t=float(distances.max()),
    )


def _ordered_distances(
    shares: Reals, value: Indices, whole: Reals, by_group: Groups, starts: Indices
) -> Reals:
    """Sum |F - G| over the scale, for the cumulative shares F of each group and G of the table.

    F is flat from one of the group's values to the next, so each such run is summed at once
    and no (groups, values) array is needed.
    """
    running = np.cumsum(shares)
    level = running - (running - shares)[starts]
    table = np.cumsum(whole)
    area = np.r_[0, np.cumsum(table)]
    last = np.r_[by_group.codes[1:] != by_group.codes[:-1], True]
    end = np.where(last, len(whole), np.roll(value, -1))
    cross = np.clip(np.searchsorted(table, level), value, end)
    above = level * (cross - value) - (area[cross] - area[value])
    below = (area[end] - area[cross]) - level * (end - cross)
    before_first = area[value] * (starts == np.arange(len(value)))
    total = by_group.sum(above + below + before_first)
    return np.maximum(total, 0) / max(len(whole) - 1, 1)
