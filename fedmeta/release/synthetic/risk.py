"""What an intruder finds in the copies. These are measurements of two attacks, and no bound."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from fedmeta.core.errors import DataError, FedmetaError
from fedmeta.release.synthetic.notice import Marked
from fedmeta.release.synthetic.variables import (
    Columns,
    Indices,
    Reals,
    Variable,
    as_names,
    encode,
    real_matches,
    row_codes,
)
from fedmeta.tables.errors import quoted

MOST_PAIRS = 50_000_000  # of a target and a row that may match it; past this, targets are sampled
FEWEST_TARGETS = 200
_PAIRS_AT_ONCE = 2_000_000
_SLACK = 1e-9  # so that 9.4 is within 0.2 of 9.2


@dataclass(frozen=True, repr=False)
class MatchRisk(Marked):
    """How an intruder fares who picks the one likeliest row for each target.

    Attributes:
        true_rate: The targets whose single likeliest row is their own, as a share of all targets.
        false_rate: The share of single likeliest rows that are wrong. None if there are none.
        targets: The rows tried: all of them, or a random sample if very many rows match.
    """

    true_rate: float
    false_rate: float | None
    targets: int


@dataclass(frozen=True, repr=False)
class CopiedRows(Marked):
    """The share of synthetic rows that equal some real row, and a real row that occurs once."""

    any_row: float
    unique_row: float


def copied_rows(table: Columns, copies: Sequence[Columns], names: Sequence[str]) -> CopiedRows:
    """Find the synthetic rows that repeat a real one in all of these columns."""
    if not (variables := encode(table, copies, as_names(names))) or not copies:
        raise FedmetaError("Give at least one copy, and name at least one column.")
    _, repeats = real_matches(variables)
    return CopiedRows(float((repeats > 0).mean()), float((repeats == 1).mean()))


def match_risk(
    table: Columns,
    copies: Sequence[Columns],
    keys: Sequence[str],
    tolerance: Mapping[str, float] | None = None,
) -> MatchRisk:
    """Measure re-identification in partially synthetic copies, whose rows are in the real order.

    The intruder knows each target's keys, and that it is in the table. In each copy, the rows that
    match share a probability of 1, and the copies are averaged. `[table]` as the copies gives the
    risk of the unaltered data.

    Args:
        keys: The columns that the intruder knows.
        tolerance: How far a numeric key may be off and still match. Default: 0.
    """
    keys, tolerance = as_names(keys), dict(tolerance or {})
    variables = encode(table, copies, keys)
    check_keys(variables, tolerance)
    if not copies or any(len(each) != len(variables[0].real) for each in variables[0].copies):
        raise DataError("Matching needs partially synthetic copies, each with the table's rows.")
    search = _Search(variables, tolerance, len(copies))
    rows = search.rows
    # Targets with the same keys get the same answer.
    kinds = row_codes(each.real for each in variables)
    first = np.unique(kinds, return_index=True)[1]
    targets = np.arange(rows)
    if search.pairs[first].sum() > MOST_PAIRS:
        size = min(max(int(MOST_PAIRS / search.pairs.mean()), FEWEST_TARGETS), rows)
        targets = np.random.default_rng(0).choice(rows, size, replace=False)
    asked, inverse = np.unique(first[kinds[targets]], return_inverse=True)
    breaks = np.flatnonzero(np.diff(search.pairs[asked].cumsum() // _PAIRS_AT_ONCE)) + 1
    found = np.concatenate([search.likeliest(part) for part in np.split(asked, breaks)])[inverse]
    unique, right = int((found >= 0).sum()), int((found == targets).sum())
    return MatchRisk(right / len(targets), 1 - right / unique if unique else None, len(targets))


def check_keys(keys: Sequence[Variable], tolerance: Mapping[str, float]) -> None:
    if not keys:
        raise FedmetaError("Name at least one key: a column that the intruder knows.")
    for name, width in tolerance.items():
        if name not in [each.name for each in keys if each.labels is None]:
            raise FedmetaError(
                f"{quoted(name)} has a tolerance, but is not a key of numbers. Make it one, or "
                "leave the tolerance out."
            )
        if not 0 <= width < math.inf:
            raise FedmetaError(f"The tolerance of {quoted(name)} must be finite, and 0 or more.")


class _Search:
    """Each copy's rows sorted by the exact keys and one loose key, so that matches are a range."""

    def __init__(self, keys: list[Variable], tolerance: dict[str, float], copies: int) -> None:
        self.rows = len(keys[0].real)
        exact: list[Reals] = []
        self._loose: list[tuple[Reals, float]] = []
        for key in keys:
            values = np.array(key.parts)
            if width := tolerance.get(key.name):
                self._loose.append((np.nan_to_num(values), width * (1 + _SLACK)))
            exact.append(1.0 * np.isnan(values) if width else values)
        shape = (copies + 1, self.rows)
        groups = row_codes(each.ravel() for each in exact).reshape(shape)
        self._loose.sort(key=lambda each: each[0][0].std() / each[1])  # the most telling is last
        values, width = self._loose.pop() if self._loose else (np.zeros(shape), 0.0)
        levels = np.unique(values)
        places = groups * len(levels) + levels.searchsorted(values)
        low = groups[0] * len(levels) + levels.searchsorted(values[0] - width)
        high = groups[0] * len(levels) + levels.searchsorted(values[0] + width, side="right")
        self._orders = places[1:].argsort(axis=1)
        ordered = np.take_along_axis(places[1:], self._orders, axis=1)
        self._starts = np.array([each.searchsorted(low) for each in ordered])
        self._sizes = np.array([each.searchsorted(high) for each in ordered]) - self._starts
        self.pairs: Indices = self._sizes.sum(axis=0)

    def likeliest(self, targets: Indices) -> Indices:
        """Return each target's single likeliest row, or -1 for none or a tie."""
        chances = sum(self._matches(copy, targets) for copy in range(len(self._orders)))
        entries = sparse.coo_array(chances)
        top = np.zeros(len(targets))
        np.maximum.at(top, entries.row, entries.data)
        best = entries.data >= top[entries.row] * (1 - 1e-12)
        found = np.full(len(targets), -1, np.intp)
        found[entries.row[best]] = entries.col[best]
        return np.where(np.bincount(entries.row[best], minlength=len(targets)) == 1, found, -1)

    def _matches(self, copy: int, targets: Indices) -> Any:
        sizes = self._sizes[copy, targets]
        who = np.repeat(np.arange(len(targets)), sizes)
        offsets = self._starts[copy, targets] - (sizes.cumsum() - sizes)
        rows = self._orders[copy, np.arange(len(who)) + offsets[who]]
        for values, width in self._loose:
            near = abs(values[copy + 1, rows] - values[0, targets[who]]) <= width
            who, rows = who[near], rows[near]
        counts = np.bincount(who, minlength=len(targets))
        parts = (1 / counts[who], rows, np.append(0, counts.cumsum()))
        return sparse.csr_array(parts, shape=(len(targets), self.rows))
