"""Synthetic copies of a table by multiple imputation, one column after another."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from fedmeta.core import series
from fedmeta.core.arrays import Rng
from fedmeta.core.errors import DataError, FedmetaError
from fedmeta.core.extras import require
from fedmeta.privacy.checks import whole
from fedmeta.release.synthetic.combining import Estimate, combine
from fedmeta.release.synthetic.disclosure import Verdict, judge
from fedmeta.release.synthetic.methods import LEAF, METHODS, Method
from fedmeta.release.synthetic.notice import Marked, SyntheticColumns
from fedmeta.release.synthetic.smoothing import rounded, smoothed
from fedmeta.release.synthetic.variables import (
    Columns,
    Mask,
    Reals,
    Variable,
    as_names,
    encode,
    generator,
)
from fedmeta.tables import limits
from fedmeta.tables.errors import listed, quoted

FEWEST_ROWS = 2 * LEAF
MOST_COPIES, MOST_COLUMNS, MOST_CLASSES, MOST_CELLS = 100, 100, 250, 50_000_000


@dataclass(frozen=True, repr=False)
class SyntheticTable(Marked):
    """Synthetic copies of a table. They are not differentially private.

    Attributes:
        real_rows: The rows of the real table.
        verdict: Hand the copies out only if `verdict.publishable`.
        copies: Each copy's columns: floats with NaN, or objects with None, where one is missing.
        categorical: The columns that were treated as categories.
    """

    method: str
    full: bool
    identifying: list[str]
    sensitive: list[str]
    real_rows: int
    verdict: Verdict
    copies: list[SyntheticColumns] = field(repr=False)
    categorical: list[str] = field(repr=False)

    def combine(self, estimates: ArrayLike, variances: ArrayLike, level: float = 0.95) -> Estimate:
        """Combine each copy's estimate and squared standard error, by the rule that fits."""
        ratio = len(self.copies[0][self.sensitive[0]]) / self.real_rows
        return combine(estimates, variances, full=self.full, size_ratio=ratio, level=level)


def synthesize(
    table: Columns,
    *,
    sensitive: Sequence[str],
    identifying: Sequence[str] = (),
    method: str = "tree",
    full: bool = False,
    copies: int = 5,
    where: ArrayLike | None = None,
    frame: Columns | None = None,
    rows: int | None = None,
    categorical: Sequence[str] = (),
    keys: Sequence[str] = (),
    seed: int | None = None,
) -> SyntheticTable:
    """Draw new values for the sensitive columns. The result is not differentially private.

    Example:
        >>> made = synthesize(table, identifying=["sex", "age"], sensitive=["income"])
        >>> made.verdict.publishable, made.copies[0]["income"]

    Args:
        table: Columns by name. One that is neither sensitive nor identifying is left out.
        sensitive: The columns to replace, each given the identifying and earlier ones.
        identifying: The columns whose real values are released.
        method: `linear`, `tree`, `forest` or `network`.
        full: Draw new rows, and do not keep the real ones.
        copies: How many copies to make.
        where: In partial synthesis, which rows to replace and to fit on. Default: all.
        frame: In full synthesis, a population to sample the identifying columns from.
            Default: a Bayesian bootstrap of the real rows.
        rows: In full synthesis, the rows of a copy. Default: as many as the table has.
        categorical: Columns of numbers that are codes. A pandas `category` is one anyway.
        keys: Released columns that an intruder knows. The verdict assumes the identifying ones.
        seed: For a repeatable result. Keep it as secret as the table.
    """
    sensitive, identifying = as_names(sensitive), as_names(identifying)
    categorical, keys = as_names(categorical), as_names(keys)
    _check_roles(sensitive, identifying, categorical + keys)
    if method not in METHODS:
        raise FedmetaError(f"There is no method {quoted(method)}. Choose {listed(list(METHODS))}.")
    if full and where is not None:
        raise FedmetaError("Full synthesis replaces every row. Leave out either full or where.")
    if not full and (frame is not None or rows is not None):
        raise FedmetaError("Partial synthesis keeps the rows. A frame or rows needs full.")
    if frame is not None and not identifying:
        raise FedmetaError("A frame supplies the identifying columns. Name at least one.")
    copies, rng = whole("copies", copies, 2, MOST_COPIES), generator(seed)
    require("sklearn", "release", "Synthesising a table")

    names = [*identifying, *sensitive]
    variables = encode(table, [], names, categorical)
    kept, targets = variables[: len(identifying)], variables[len(identifying) :]
    count = len(targets[0].real)
    rows = count if rows is None else whole("rows", rows, 2, limits.ROWS)
    *_, where = series.aligned(*(table[name] for name in names), where)
    chosen = np.ones(count, bool) if where is None else np.asarray(series.as_mask(where))
    if chosen.dtype != bool or chosen.shape != (count,):
        raise FedmetaError(f"where must be True or False for each of the {count:,} rows.")
    _check_sizes(targets, chosen, copies * max(rows, count) * len(names))

    if frame is not None:
        joint = encode(table, [frame], identifying, categorical)
        kept = _from_frame(kept, joint, copies, rows, rng)
    elif full:
        picks = [rng.choice(count, rows, p=rng.dirichlet(np.ones(count))) for _ in range(copies)]
        kept = [replace(each, copies=[each.real[pick] for pick in picks]) for each in kept]
    else:
        kept = [replace(each, copies=[each.real] * copies) for each in kept]

    intercept = Variable("", [""], np.zeros(count), [np.zeros(rows)] * copies)
    for target in targets:
        predictors = [intercept, *kept]
        if where is None:
            drawn = _impute(METHODS[method], predictors, target, rng)
        else:
            predictors = [each.rows(chosen, chosen) for each in predictors]
            new = _impute(METHODS[method], predictors, target.rows(chosen), rng)
            drawn = [target.real.copy() for _ in new]
            for values, replacements in zip(drawn, new, strict=True):
                values[chosen] = replacements
        kept.append(replace(target, copies=drawn))

    made = [
        SyntheticColumns({each.name: each.decode(each.copies[index]) for each in kept})
        for index in range(copies)
    ]
    coded = [each.name for each in kept if each.labels is not None]
    released = encode(table, made, names, coded)
    verdict = judge(
        released[: len(identifying)],
        released[len(identifying) :],
        keys,
        unreplaced=int((~chosen).sum()),
        framed=frame is not None,
        full=full,
    )
    return SyntheticTable(method, bool(full), identifying, sensitive, count, verdict, made, coded)


def _check_roles(sensitive: list[str], identifying: list[str], mentioned: list[str]) -> None:
    names = [*identifying, *sensitive]
    if not sensitive:
        raise FedmetaError("Name at least one sensitive column, or nothing would be synthetic.")
    if len(names) > MOST_COLUMNS:
        raise FedmetaError(f"At most {MOST_COLUMNS} columns can be released. Name fewer.")
    for position, name in enumerate(names):
        if name in names[:position]:
            raise FedmetaError(
                f"Column {quoted(name)} is named twice. Make it either identifying or sensitive."
            )
    for name in mentioned:
        if name not in names:
            raise FedmetaError(
                f"Column {quoted(name)} is a key or categorical, but is not released. Make it "
                "identifying or sensitive, or leave it out there."
            )


def _check_sizes(targets: Sequence[Variable], chosen: Mask, cells: int) -> None:
    if cells > MOST_CELLS:
        raise DataError(
            f"The copies would have {cells:,} cells in all, and the limit is {MOST_CELLS:,}. "
            "Ask for fewer copies, rows or columns."
        )
    for target in targets:
        if (rows := np.count_nonzero(chosen & ~np.isnan(target.real))) < FEWEST_ROWS:
            raise DataError(
                f"Column {quoted(target.name)} has {rows} values to learn from, and needs "
                f"{FEWEST_ROWS}. Give more rows, or leave the column out."
            )
        if target.labels is not None and len(target.labels) > MOST_CLASSES:
            raise DataError(
                f"Column {quoted(target.name)} has {len(target.labels):,} categories, and the "
                f"limit for a sensitive column is {MOST_CLASSES}. Group them, or leave it out."
            )


def _impute(method: Method, predictors: list[Variable], target: Variable, rng: Rng) -> list[Reals]:
    if (missing := np.isnan(target.real)).any():
        gap = Variable(target.name, [False, True], missing.astype(np.float64), [])
        gaps = _impute(method, predictors, gap, rng)
        observed = [each.rows(~missing) for each in predictors]
        values = _impute(method, observed, target.rows(~missing), rng)
        return [np.where(g == 1, np.nan, v) for g, v in zip(gaps, values, strict=True)]
    if np.ptp(target.real) == 0:
        return [np.full(len(each), target.real[0]) for each in predictors[0].copies]
    drawn = method(predictors, target, rng)
    if target.labels is not None:
        return drawn
    drawn = [smoothed(each, target.real, rng) for each in drawn]
    # A clock rounds its own times.
    return drawn if target.clock else [rounded(each, target.real) for each in drawn]


def _from_frame(
    kept: list[Variable], joint: list[Variable], copies: int, rows: int, rng: Rng
) -> list[Variable]:
    """Sample the identifying columns from a frame, which is the one copy in `joint`."""
    for alone, both in zip(kept, joint, strict=True):
        if both.labels is not None and not np.isin(both.copies[0], both.real).any():
            raise DataError(
                f"Column {quoted(alone.name)} has no category that is in both the frame and the "
                "table. Write it the same way in both."
            )
        if (alone.labels is None) != (both.labels is None):
            raise DataError(f"The frame has text among the numbers of {quoted(alone.name)}.")
    if (size := len(joint[0].copies[0])) < rows:
        raise DataError(f"The frame has {size:,} rows, and a copy needs {rows:,}. Ask for fewer.")
    picks = [rng.choice(size, rows, replace=False) for _ in range(copies)]
    return [replace(each, copies=[each.copies[0][pick] for pick in picks]) for each in joint]
