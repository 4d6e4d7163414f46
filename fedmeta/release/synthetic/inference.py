"""Attribute inference: guessing a person's value from the synthetic rows that are like them."""

from collections.abc import Sequence

import numpy as np

from fedmeta.release.synthetic.smoothing import top_coded
from fedmeta.release.synthetic.variables import (
    Indices,
    Mask,
    Reals,
    Variable,
    group_codes,
    row_codes,
)
from fedmeta.transparency.pooling import MIN_PEOPLE

_NEARLY_ALL = 0.95
_LIKELY = 2 / 3


class Inference:
    """An intruder who groups the copies' rows by the known columns, and guesses for each group.

    The guess is the group's median, or its commonest category. A number is right if it is within
    a tenth of the column's mean absolute deviation. Missing values take no part.

    Attributes:
        real: The values of the people who have one.
        right: Whether the guess for each of them is right.
        errors: How many guesses are wrong.
        blind_errors: How many would be wrong if the whole table's typical value were the guess.
    """

    def __init__(self, known: Sequence[Variable], target: Variable) -> None:
        if len(np.unique(target.real[_present(target, target.real)])) < 2:
            # In a column of ticks and empty cells, being empty is the other value.
            ticks = [_present(target, each).astype(np.float64) for each in target.parts]
            target = Variable(target.name, [False, True], ticks[0], ticks[1:])
        real, drawn = target.real, np.concatenate(target.copies)
        if known:
            groups, drawn_groups = group_codes(known)
        else:
            groups, drawn_groups = np.zeros(len(real), np.intp), np.zeros(len(drawn), np.intp)
        size = max(groups.max(), drawn_groups.max()) + 1
        self._rows, usable = np.flatnonzero(_present(target, real)), _present(target, drawn)
        self.real, self._groups = real[self._rows], groups[self._rows]
        drawn, drawn_groups = drawn[usable], drawn_groups[usable]

        typical = _medians if target.labels is None else _modes
        self._blind = typical(self.real, np.zeros_like(self._groups), 1)[0]
        self._guesses = typical(drawn, drawn_groups, size)
        self._tolerance = 0.0
        if target.labels is None:
            self._tolerance = abs(top_coded(self.real) - self._blind).mean() / 10

        self.right = self._near(self.real, self._guesses[self._groups])
        self.errors = np.count_nonzero(~self.right)
        self.blind_errors = np.count_nonzero(~self._near(self.real, self._blind))
        agreeing = np.bincount(drawn_groups, self._near(drawn, self._guesses[drawn_groups]), size)
        self._confidence = agreeing / np.bincount(drawn_groups, minlength=size).clip(1)

    def exposed_rows(self) -> Indices:
        """Return the people whose group gives them away, which is the homogeneity attack.

        Nearly all of such a group have one value, which is likely for them by the copies, and is
        not likely for other people.
        """
        size, ordered = len(self._guesses), np.sort(self.real)
        members = np.bincount(self._groups, minlength=size)
        hits = np.bincount(self._groups, self.right, size)
        lowest = ordered.searchsorted(self._guesses - self._tolerance)
        highest = ordered.searchsorted(self._guesses + self._tolerance, side="right")
        share_elsewhere = (highest - lowest - hits) / (len(ordered) - members).clip(1)
        # Among many small groups, some hold only the table's typical value by chance. Guessing
        # that value for them takes no release.
        expected_by_chance = size * share_elsewhere.clip(0, 1) ** hits
        is_chance = self._near(self._guesses, self._blind) & (expected_by_chance >= 1)
        exposed = (
            (members >= MIN_PEOPLE)
            & (members < len(ordered))
            & (hits >= _NEARLY_ALL * members)
            & (self._confidence >= _LIKELY)
            & (share_elsewhere < _LIKELY)
            & ~is_chance
        )
        return np.asarray(self._rows[exposed[self._groups] & self.right])

    def _near(self, values: Reals, guesses: Reals) -> Mask:
        return np.asarray(abs(values - guesses) <= self._tolerance)


def _present(variable: Variable, values: Reals) -> Mask:
    if variable.labels is not None and variable.labels[-1] is None:
        return np.asarray(values < len(variable.labels) - 1)
    return np.asarray(~np.isnan(values))


def _medians(values: Reals, groups: Indices, size: int) -> Reals:
    """Return each group's median, or NaN if it is empty."""
    counts = np.bincount(groups, minlength=size)
    middles = counts.cumsum() - counts + counts // 2
    ordered = np.append(values[np.lexsort((values, groups))], np.nan)
    return np.asarray(ordered[np.where(counts, middles, -1)])


def _modes(values: Reals, groups: Indices, size: int) -> Reals:
    """Return each group's commonest category, or NaN if it is empty."""
    pairs = row_codes([groups, values])
    order = np.lexsort((-np.bincount(pairs)[pairs], groups))
    filled, first = np.unique(groups[order], return_index=True)
    modes = np.full(size, np.nan)
    modes[filled] = values[order[first]]
    return modes
