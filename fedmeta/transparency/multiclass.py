"""The optimal rule for more than two outcomes: bisection on β over a linear program."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fedmeta.transparency.confidence import group_confidences, group_priors
from fedmeta.transparency.inputs import Groups, Mask, Reals, TransparencyError

MOST_RATES = 10_000
# Each group's mass is scaled to this, which puts HiGHS's absolute tolerances far below ours.
_SCALE = 1000
_SLACK = 1e-8
_DUST = 1e-10


def check_size(rule: Reals) -> None:
    if rule.size > MOST_RATES:
        raise TransparencyError(
            f"{len(rule):,} records with {rule.shape[1]:,} outcomes make {rule.size:,} rates, and "
            f"the limit for more than two outcomes is {MOST_RATES:,}. Merge records or outcomes."
        )


def solve(
    mass: Reals, rule: Reals, low: Reals, high: Reals, groups: Groups, *, worst_only: bool = False
) -> tuple[Reals, Reals]:
    """Return each group's least β, and a rule that attains it. Every mass must be positive.

    With `worst_only`, only the largest β is the least possible, and only to five places.
    """
    best, attained = rule.copy(), group_confidences(mass, rule, groups)
    lower, upper = group_priors(mass, groups), attained.copy()
    tried = lower.copy()  # many groups reach their prior, and then need no bisection
    while (open_ := upper - lower.max() > 1e-5 if worst_only else upper - lower > 1e-10).any():
        feasible, found = attempt(mass, rule, low, high, groups, tried, open_)
        reached = group_confidences(mass, found, groups)
        best = np.where((reached < attained)[groups.codes, None], found, best)
        attained = np.minimum(attained, reached)
        lower = np.where(open_ & ~feasible, tried, lower)
        upper = np.minimum(np.where(feasible, tried, upper), attained)
        tried = (lower + upper) / 2
    return attained, best


def attempt(
    mass: Reals, rule: Reals, low: Reals, high: Reals, groups: Groups, betas: Reals, chosen: Mask
) -> tuple[Mask, Reals]:
    """Tell which chosen groups can meet their β, and return `rule` with their rows replaced."""
    rows = chosen[groups.codes]
    part = groups.only(rows)
    weight = (mass * _SCALE / groups.sum(mass)[groups.codes])[rows, None]
    joint, slack = _least_slack(weight, low[rows], high[rows], part, betas[chosen])

    # An outcome that only rounding keeps alive would point at one record with certainty.
    joint[(part.sum(joint) < _DUST * _SCALE)[part.codes]] = 0
    rates = np.clip(joint / weight, low[rows], high[rows])
    # A record of negligible mass lies within the solver's tolerance, and may not sum to 1.
    rates = np.where(abs(rates.sum(axis=1, keepdims=True) - 1) < 1e-9, rates, rule[rows])
    feasible, found = np.zeros(groups.count, bool), rule.copy()
    feasible[chosen], found[rows] = slack <= _SLACK, rates
    return feasible, found


def _least_slack(
    weight: Reals, low: Reals, high: Reals, groups: Groups, betas: Reals
) -> tuple[Reals, Reals]:
    """Minimise each group's excess over its β. One program holds all groups, side by side.

    The variables are the joint masses q (records, outcomes), their totals t (groups, outcomes)
    and the slacks s (groups), with q <= β t + s.
    """
    from scipy import sparse
    from scipy.optimize import linprog

    records, outcomes = low.shape
    totals = groups.count * outcomes
    q, width = np.arange(low.size), low.size + totals + groups.count
    record, outcome = np.divmod(q, outcomes)
    group = groups.codes[record]
    total, every = group * outcomes + outcome, np.arange(totals)

    def matrix(height: int, *terms: tuple[ArrayLike, ArrayLike, ArrayLike]) -> Any:
        """Build from rows, columns and values. Stacking blocks would take longer than solving."""
        rows, columns, values = zip(*(np.broadcast_arrays(*term) for term in terms), strict=True)
        places = np.concatenate(rows), np.concatenate(columns)
        return sparse.coo_array((np.concatenate(values), places), shape=(height, width))

    t, s = low.size, low.size + totals
    private = matrix(low.size, (q, q, 1.0), (q, t + total, -betas[group]), (q, s + group, -1.0))
    sums = matrix(
        records + totals,
        (record, q, 1.0),
        (records + total, q, 1.0),
        (records + every, t + every, -1.0),
    )
    limits = np.column_stack([(weight * low).ravel(), (weight * high).ravel()])
    result = linprog(
        np.r_[np.zeros(low.size + totals), np.ones(groups.count)],
        A_ub=private,
        b_ub=np.zeros(low.size),
        A_eq=sums,
        b_eq=np.r_[weight.ravel(), np.zeros(totals)],
        bounds=np.vstack([limits, np.tile([0, np.inf], (totals + groups.count, 1))]),
        options={"primal_feasibility_tolerance": 1e-10, "presolve": False},
    )
    if not result.success:
        raise TransparencyError(
            f"The linear program failed: {result.message} Merge records of very small mass."
        )
    return result.x[: low.size].reshape(low.shape), result.x[-groups.count :]
