"""Group and individual fairness of a rule."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fedmeta.core import series
from fedmeta.transparency.fidelity import Metric
from fedmeta.transparency.inputs import (
    Groups,
    Reals,
    TransparencyError,
    by_outcome,
    check_choice,
    checked_mass,
    checked_numbers,
    checked_rule,
    ratio,
)


@dataclass(frozen=True, eq=False)
class Parity:
    """How a rule treats the values of a protected attribute. The worst pair counts.

    Attributes:
        rates: Each value's mean rate, in the sorted order of the values.
        bias: The statistical parity bias: the greatest rate less the least.
        ratio: The least rate over the greatest, with 0/0 = 1. The 80% rule asks for 0.8.
        ratio_both_outcomes: The lesser of `ratio` and the same ratio for the other outcome.
    """

    rates: Reals
    bias: float
    ratio: float
    ratio_both_outcomes: float


def _checked(mass: ArrayLike, rule: ArrayLike, protected: ArrayLike) -> tuple[Reals, Reals, Groups]:
    rates = checked_rule(rule)
    if rates.ndim != 1:
        raise TransparencyError("Parity is of one outcome. Pass that outcome's column of the rule.")
    masses, sides = checked_mass(mass, len(rates)), Groups.of(protected, len(rates), "protected")
    if sides.count < 2 or not sides.max(masses).all():
        raise TransparencyError("protected needs two or more values, each with a positive mass.")
    return masses / masses.max(), rates, sides


def parity(mass: ArrayLike, rule: ArrayLike, *, protected: ArrayLike) -> Parity:
    """Measure statistical parity and the p% rule.

    Args:
        mass: Each record's count or probability.
        rule: Each record's rate of the positive outcome.
        protected: Each record's value of the protected attribute.

    Example:
        >>> parity([1, 1, 2], [0, 0.5, 1], protected=["f", "f", "m"]).bias
        0.75
    """
    masses, rates, sides = _checked(*series.aligned(mass, rule, protected))
    means = np.minimum(sides.mean(rates, masses), 1)
    both = by_outcome(means)
    ratios = ratio(both.min(axis=0), both.max(axis=0), 1)
    return Parity(means, float(np.ptp(means)), float(ratios[0]), float(ratios.min()))


def conditional_parity(
    mass: ArrayLike, rule: ArrayLike, *, protected: ArrayLike, strata: ArrayLike
) -> Reals:
    """Return the parity bias inside each stratum, in the sorted order of the strata's labels.

    It is NaN for a stratum that holds fewer than two of the protected values.
    """
    mass, rule, protected, strata = series.aligned(mass, rule, protected, strata)
    masses, rates, sides = _checked(mass, rule, protected)
    layers = Groups.of(strata, len(rates), "strata")
    cells = layers.split_by(sides)
    present = cells.sum(masses) > 0
    means = cells.mean(rates, masses)[present]
    by_layer = Groups(layers.codes[cells.members()][present], layers.count)
    return np.where(by_layer.sizes() > 1, by_layer.max(means) - by_layer.min(means), np.nan)


def individual_bias(
    rule: ArrayLike, *, distance: ArrayLike, metric: Metric = "total_variation"
) -> float:
    """Return the most by which two records' outcomes differ beyond the distance between them.

    Args:
        rule: A rate for each record, or a row of rates over the outcomes.
        distance: How unlike each pair of records is, as (records, records).
        metric: `total_variation`, or `log_ratio`: the largest |ln ratio| over the outcomes,
            which is infinite when only one of two records can have some outcome.
    """
    check_choice(metric, "metric", Metric)
    rates, apart = by_outcome(checked_rule(rule)), checked_numbers(distance, "distance")
    if apart.shape != (len(rates),) * 2:
        raise TransparencyError(
            f"distance has the shape {apart.shape}, but must be {len(rates)} by {len(rates)}."
        )
    differ = np.zeros_like(apart)
    for column in rates.T:
        if metric == "total_variation":
            differ += abs(column[:, None] - column) / 2
        else:
            with np.errstate(divide="ignore", invalid="ignore"):
                # fmax passes over the NaN of two zeros, which do not differ.
                differ = np.fmax(differ, abs(np.log(column)[:, None] - np.log(column)))
    return max(float((differ - apart).max()), 0.0)
