"""The most private rule at a given fidelity, its inverse, and the curve between the two.

Two outcomes have a closed form, which solves all groups at once. docs/transparency.md
derives it, in the symbols that the comments give. More outcomes go to `multiclass`.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fedmeta.transparency import multiclass
from fedmeta.transparency.confidence import group_confidences, group_priors
from fedmeta.transparency.fidelity import Kind, bounds
from fedmeta.transparency.inputs import (
    Groups,
    Mask,
    Reals,
    TransparencyError,
    by_outcome,
    check_choice,
    checked_records,
    checked_share,
    ratio,
)

_ROUNDING = 1e-13
_BISECTIONS = 40


@dataclass(frozen=True, eq=False)
class OptimalRule:
    """A rule to announce.

    Attributes:
        beta: The maximum confidence under `rule`, over all groups.
        rule: The announced rates, shaped like the true ones.
        fidelity: The fidelity that every group keeps.
        prior: The confidence that the masses give away alone. No rule has a lower β.
        group_betas: Each group's β, in the sorted order of the groups' labels.
        group_fidelities: The fidelity that each was solved at.
    """

    beta: float
    rule: Reals
    fidelity: float
    prior: float
    group_betas: Reals
    group_fidelities: Reals


class _Side:
    """One of two outcomes, spread over each group as evenly as the bounds allow."""

    def __init__(self, mass: Reals, low: Reals, high: Reals, groups: Groups) -> None:
        # L: the most mass that some record must give this outcome.
        self.forced = groups.max(mass * low)
        # A or B: the greatest rates that give no record more than that.
        self.rates = np.minimum(high, ratio(self.forced[groups.codes], mass, 1))
        self.total = groups.sum(mass * self.rates)

    def room(self, beta: Reals) -> Reals:  # g
        return np.maximum(beta * self.total - self.forced, 0)


def _optimum(mass: Reals, low: Reals, high: Reals, groups: Groups) -> tuple[Reals, _Side, _Side]:
    """Return each group's least β over the binary rules from `low` to `high`, and both sides."""
    yes, no = _Side(mass, low, high, groups), _Side(mass, 1 - high, 1 - low, groups)
    lower_bounds = [
        ratio(yes.forced, yes.total),
        ratio(no.forced, no.total),
        (yes.forced + no.forced) / groups.sum(mass),
        group_priors(mass, groups),
    ]
    return np.minimum(np.max(lower_bounds, axis=0), 1), yes, no


def _solve_binary(
    mass: Reals, rule: Reals, low: Reals, high: Reals, groups: Groups
) -> tuple[Reals, Reals]:
    """Return each group's least β, and a rule that attains it. Every mass must be positive."""
    betas, yes, no = _optimum(mass, low, high, groups)
    room = yes.room(betas)
    weight = ratio(room, room + no.room(betas))[groups.codes]
    mixed = np.clip((1 - weight) * yes.rates + weight * (1 - no.rates), low, high)

    # Where one rate fits a whole group it tells nothing, and the mean distorts least.
    floor, ceiling = groups.max(low), groups.min(high)
    constant = np.clip(groups.mean(rule, mass), floor, ceiling)
    return betas, np.where((floor <= ceiling)[groups.codes], constant[groups.codes], mixed)


def solve_within(mass: Reals, rates: Reals, low: Reals, high: Reals, groups: Groups) -> Reals:
    """Return the rule with the least β between two bounds. All are (records, outcomes)."""
    if rates.shape[1] == 2:
        return by_outcome(_solve_binary(mass, rates[:, 0], low[:, 0], high[:, 0], groups)[1])
    multiclass.check_size(rates)
    return multiclass.solve(mass, rates, low, high, groups)[1]


class _Problem:
    """Checked input. Records without mass are set aside, and keep their true rates."""

    def __init__(
        self, mass: ArrayLike, rule: ArrayLike, groups: ArrayLike | None, kind: Kind
    ) -> None:
        check_choice(kind, "kind", Kind)
        self.kind = kind
        self.mass, self.given, self.groups = checked_records(mass, rule, groups)
        self.rule = self.given[:, 0] if self.given.shape[1:] == (2,) else self.given
        self.kept = self.mass > 0
        if not self.kept.all():
            self.mass, self.rule = self.mass[self.kept], self.rule[self.kept]
            self.groups = self.groups.only(self.kept)
        self.is_binary = self.rule.ndim == 1
        if not self.is_binary:
            multiclass.check_size(self.rule)
        self.prior = float(group_priors(self.mass, self.groups).max())

    def bounds(self, fidelity: float | Reals) -> tuple[Reals, Reals]:
        """Return the bounds for one fidelity, or for one a group."""
        level = fidelity[self.groups.codes] if isinstance(fidelity, np.ndarray) else fidelity
        return bounds(self.rule, level, self.kind)

    def solve(self, fidelity: float | Reals) -> OptimalRule:
        solve = _solve_binary if self.is_binary else multiclass.solve
        betas, rates = solve(self.mass, self.rule, *self.bounds(fidelity), self.groups)
        rule = self.given.copy()
        rule[self.kept] = rates if rates.ndim == rule.ndim else np.column_stack([rates, 1 - rates])
        levels = np.full(len(betas), fidelity, np.float64)
        return OptimalRule(float(betas.max()), rule, float(levels.min()), self.prior, betas, levels)

    def least_beta(self, fidelity: float) -> float:
        low, high = self.bounds(fidelity)
        if self.is_binary:
            return float(_optimum(self.mass, low, high, self.groups)[0].max())
        betas, _ = multiclass.solve(self.mass, self.rule, low, high, self.groups, worst_only=True)
        return float(betas.max())

    def meets(self, beta: float, fidelities: Reals, chosen: Mask) -> Mask:
        low, high = self.bounds(fidelities)
        if self.is_binary:
            return _optimum(self.mass, low, high, self.groups)[0] <= beta + _ROUNDING
        betas = np.full(self.groups.count, beta)
        return multiclass.attempt(self.mass, self.rule, low, high, self.groups, betas, chosen)[0]


def optimal_rule(
    mass: ArrayLike,
    rule: ArrayLike,
    fidelity: float = 0.9,
    *,
    kind: Kind = "delta",
    groups: ArrayLike | None = None,
) -> OptimalRule:
    """Return the rule within `fidelity` of the true one that has the least maximum confidence.

    This bounds what a reader of the rule believes. It is not differential privacy.

    Args:
        mass: Each record's count or probability. A record is one value of the private
            attributes within a group: merge rows that share both.
        rule: Each record's true rate of the positive outcome, which takes linear time; or a row
            of rates over more outcomes, which takes linear programs.
        fidelity: From 0 (any rule) to 1 (the true rule).
        kind: `delta` or `alpha`; see `fidelity_bounds`.
        groups: A label for each record, equal where the public attributes are. Default: one group.

    Raises:
        TransparencyError: For a negative or missing number, a rate above 1, unequal lengths
            or a group without mass.

    Example:
        >>> best = optimal_rule([12, 5, 3], [0, 0, 1], fidelity=0.9)
        >>> round(best.beta, 6), best.rule.round(6).tolist()
        (0.675, [0.1, 0.02, 0.9])
    """
    return _Problem(mass, rule, groups, kind).solve(checked_share(fidelity, "fidelity"))


def greatest_fidelity(
    mass: ArrayLike,
    rule: ArrayLike,
    *,
    beta: float,
    kind: Kind = "delta",
    groups: ArrayLike | None = None,
) -> OptimalRule:
    """Return the most faithful rule whose maximum confidence is at most `beta`.

    Each group is solved at its own greatest fidelity, and the result's `fidelity` is the least
    of these. It is 0 when no positive one works, as is common for `alpha`: the rule then says
    nothing about the true one. The other arguments are those of `optimal_rule`.

    Raises:
        TransparencyError: If the masses alone give more confidence than `beta`.

    Example:
        >>> round(greatest_fidelity([12, 5, 3], [0, 0, 1], beta=0.7).fidelity, 5)
        0.92969
    """
    required, problem = checked_share(beta, "beta"), _Problem(mass, rule, groups, kind)
    if required + _ROUNDING < problem.prior:
        least = math.ceil(problem.prior * 1e6 - 1e-6) / 1e6
        raise TransparencyError(
            f"No rule has beta {required:g}: in some group, one record holds {least:g} of the "
            f"mass. Ask for at least {least:g}, or merge groups by using fewer public attributes."
        )
    exposed = group_confidences(problem.mass, problem.rule, problem.groups) > required + _ROUNDING
    # Bisect on each group's fidelity. A group that is not exposed keeps a fidelity of 1.
    accepted, refused = np.where(exposed, 0.0, 1.0), np.ones(len(exposed))
    for _ in range(_BISECTIONS if exposed.any() else 0):
        middle = (accepted + refused) / 2
        worked = problem.meets(required, middle, exposed)
        accepted, refused = np.where(worked, middle, accepted), np.where(worked, refused, middle)
    return problem.solve(accepted)


def trade_off(
    mass: ArrayLike,
    rule: ArrayLike,
    *,
    fidelities: Iterable[float],
    kind: Kind = "delta",
    groups: ArrayLike | None = None,
) -> Reals:
    """Return the least β at each fidelity. The curve depends on the true rule: keep it private.

    The other arguments are those of `optimal_rule`. For more than two outcomes the values are
    good to 1e-5.
    """
    problem = _Problem(mass, rule, groups, kind)
    return np.array([problem.least_beta(checked_share(each, "fidelity")) for each in fidelities])
