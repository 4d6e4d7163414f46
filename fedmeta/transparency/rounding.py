"""The rule that a report announces: the optimal rule, in round numbers.

The optimizer moves many rates exactly as far as fidelity allows, so a reader could move them back.
It is therefore given bounds that are rounded inward to a coarse step, and it sees no exact rate.
"""

import math

import numpy as np

from fedmeta.transparency.confidence import group_confidences
from fedmeta.transparency.fidelity import Kind, bounds
from fedmeta.transparency.inputs import Groups, Reals, by_outcome
from fedmeta.transparency.optimizer import solve_within

_DIGITS = 12
# 1e-12, 2e-12, 5e-12, and so on up to 0.05. Each divides 1, so rounded rates can sum to 1.
_STEPS = np.array([each * 10.0**power for power in range(-_DIGITS, -1) for each in (1, 2, 5)])
_TIE = 1e-9


def rounded_up(number: float, places: int = 2) -> float:
    """Round an upper bound so that it stays true, past the noise of floating point."""
    return float(math.ceil(number * 10**places - 1e-6) / 10**places)


def rounded_down(number: float, places: int = 2) -> float:
    return float(math.floor(number * 10**places + 1e-6) / 10**places)


def steps(rates: Reals, fidelity: float, kind: Kind) -> Reals:
    """Return each record's step, as a column: at most half of what its rates may move."""
    room = np.full(len(rates), 1.0 - fidelity)
    if kind == "alpha" and fidelity > 0:
        room *= np.where(rates > 0, rates, 1).min(axis=1)
    place = np.searchsorted(_STEPS, room / 2 * (1 + _TIE), side="right") - 1
    return np.asarray(_STEPS[np.maximum(place, 0), None])


def outcome_bounds(rates: Reals, fidelity: float, kind: Kind) -> tuple[Reals, Reals]:
    """Return the fidelity's bounds on (records, outcomes), given that each row sums to 1."""
    return _tightened(*bounds(rates, fidelity, kind))


def announced_rule(mass: Reals, rule: Reals, groups: Groups, fidelity: float, kind: Kind) -> Reals:
    """Return round rates within `fidelity` of `rule`, shaped like it, with a low β."""
    true = _to_multiples(by_outcome(rule), _STEPS[:1])  # without the noise of floating point
    step = steps(true, fidelity, kind)
    unit = 10 ** np.floor(np.log10(step) + _TIE)  # the last decimal place that is announced
    low, high = bounds(true, fidelity, kind)
    low = np.minimum(np.ceil(low / step - _TIE) * step, true)
    high = np.maximum(np.floor(high / step + _TIE) * step, true)

    # A rate of 0 would rule its record out for certain, so none is announced where there is room.
    lifted = np.maximum(low, np.minimum(unit, high))
    low = np.where(lifted.sum(axis=1, keepdims=True).round(_DIGITS) <= 1, lifted, low)

    coarse = _to_multiples(true, step)
    best = solve_within(mass, coarse, *_tightened(low, high), groups)

    # Which way the last place is rounded can move β a lot, so each group takes its best way.
    ways = [_to_multiples(best, unit, first) for first in (None, *range(best.shape[1]))]
    betas = np.array([group_confidences(mass, way, groups) for way in ways]).round(_DIGITS)
    announced = np.array(ways)[betas.argmin(axis=0)[groups.codes], np.arange(len(mass))]
    return np.asarray(announced[:, 0] if rule.ndim == 1 else announced)


def _tightened(low: Reals, high: Reals) -> tuple[Reals, Reals]:
    """Narrow each outcome's bounds to what the other outcomes' bounds leave for it."""
    least = np.maximum(low, 1 - (high.sum(axis=1, keepdims=True) - high))
    most = np.minimum(high, 1 - (low.sum(axis=1, keepdims=True) - low))
    return least, np.maximum(most, least)


def _to_multiples(rates: Reals, step: Reals, first: int | None = None) -> Reals:
    """Round each rate up or down to a multiple of `step`, so that each row still sums to 1.

    The largest remainders are rounded up, after that of the outcome `first`.
    """
    whole, remainder = np.divmod((rates / step).round(3), 1)
    if first is not None:
        remainder[:, first] += remainder[:, first] > 0
    lacking = (1 / step).round() - whole.sum(axis=1, keepdims=True)
    rank = np.argsort(np.argsort(-remainder, axis=1, kind="stable"), axis=1)
    return np.asarray(((whole + (rank < lacking)) * step).round(_DIGITS))
