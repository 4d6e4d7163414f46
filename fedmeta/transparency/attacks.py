"""Inference attacks: each recovers a rule from what a report shows, then guesses with it."""

from dataclasses import dataclass
from itertools import product

import numpy as np

from fedmeta.core.arrays import Indices
from fedmeta.transparency.confidence import confidences
from fedmeta.transparency.inputs import Groups, Mask, Reals, by_outcome, ratio

MOST_BANDS = 10  # the fairness attack tries every sign of every band's gap
RECOVERED = 0.001  # a guess this near a true rate has recovered it
_SIMPLE_DENOMINATORS = (*range(1, 11), 20, 100)
_TIE = 1e-9


@dataclass(frozen=True)
class Inference:
    """The success of a reader who guesses the likeliest record for each group and outcome."""

    confidence: float  # in the surest guess
    hit_rate: float  # how often that guess is really right; the highest, among ties
    overall_hit_rate: float  # the share of all people who are guessed right
    rule_error: float  # the recovered rule's mean distance from the true one
    exact: float  # the share of people whose true rate is found exactly
    recovered: float  # the same, or so nearly that it makes no difference


def infer(mass: Reals, true: Reals, believed: Reals, groups: Groups) -> Inference:
    """Score the guesses of a reader who takes `believed` for the rule."""
    belief, real = confidences(mass, believed, groups), confidences(mass, true, groups)
    # Faced with an outcome that the believed rule excludes, the reader falls back on the masses.
    excluded = (groups.max(belief) == 0)[groups.codes]
    ranking = np.where(excluded, (mass / groups.sum(mass)[groups.codes])[:, None], belief)
    guessed = ranking >= groups.max(ranking)[groups.codes] - _TIE
    chance = guessed / groups.sum(guessed)[groups.codes]
    error = abs(by_outcome(believed) - by_outcome(true)).sum(axis=1) / 2
    return Inference(
        confidence=float(belief.max()),
        hit_rate=float(real[belief >= belief.max() - _TIE].max()),
        overall_hit_rate=float(np.average((chance * by_outcome(true)).sum(axis=1), weights=mass)),
        rule_error=float(np.average(error, weights=mass)),
        exact=float(np.average(error < 1e-6, weights=mass)),
        recovered=float(np.average(_recovered(mass, true, believed, error), weights=mass)),
    )


def _recovered(mass: Reals, true: Reals, believed: Reals, error: Reals) -> Mask:
    """Return the records whose rate is recovered.

    A guess that everyone in a record has one outcome also counts if it has a few exceptions: at
    most a tenth of the share that it would have in the whole table.
    """
    guess = by_outcome(believed)
    overall = np.average(by_outcome(true), axis=0, weights=mass)
    allowed = np.where(guess.max(axis=1) > 1 - _TIE, (1 - overall[guess.argmax(axis=1)]) / 10, 0)
    return np.asarray(error <= np.maximum(allowed, RECOVERED) + _TIE)


def round_to_certainty(rates: Reals) -> Reals:
    """Take everyone in a record to have its likeliest outcome. `rates` is (records, outcomes)."""
    return np.asarray(np.eye(rates.shape[1])[rates.argmax(axis=1)])


@dataclass(frozen=True, eq=False)
class Band:
    """What fidelity tells a reader about each true rate. All are (records, outcomes).

    The optimizer moves many rates as far as it may. The true one then lies within one `step` of
    rounding from the `edge` of the announced rate's bounds.
    """

    announced: Reals
    edge: Reals  # the bound on the true rate's side, or the announced rate if that did not move
    step: Reals

    def undone(self) -> Reals:
        """Move each rate back by all that fidelity allows."""
        return self._as_rule(self.edge)

    def whole_people(self, people: Reals) -> Reals:
        """Take the likeliest fraction over each record's number of people."""
        # The optimizer's bounds are multiples of the step, so no other rate lies at one.
        at_bound = abs(self.announced - (self.announced / self.step).round() * self.step) < _TIE
        middle = self.edge - 0.49 * self._outward * self.step  # a tie goes to the edge
        guess = np.where(at_bound, middle, self.announced)
        size = people[:, None]
        return self._as_rule(((guess * size).round() / size).clip(0, 1))

    def simple_fractions(self) -> Reals:
        """Take the simplest fraction within a step of the edge, which needs no counts."""
        guess = self.edge
        for size in reversed(_SIMPLE_DENOMINATORS):
            fraction = self._outward * np.floor(self._outward * self.edge * size + _TIE) / size
            guess = np.where(abs(fraction - self.edge) < self.step - _TIE, fraction, guess)
        return self._as_rule(guess)

    @property
    def _outward(self) -> Reals:
        return np.asarray(np.sign(self.edge - self.announced))

    def _as_rule(self, guess: Reals) -> Reals:
        total = guess.sum(axis=1, keepdims=True)
        return np.where(total > 0, ratio(guess, total), self.announced)


def rule_from_fairness(shares: Reals, rates: Reals, gaps: Reals, known: float) -> Reals:
    """Recover two sides' rates in each band from published fairness measures.

    Beyond three bands the equations leave some freedom, and the flattest solution is taken.

    Args:
        shares: Each band's share of each side, as (2, bands).
        rates: Each side's overall rate.
        gaps: The conditional parity bias in each band.
        known: The first side's rate in the first band, which the attacker learnt as her own.

    Returns:
        Rates as (2, bands), not yet clipped: inexact shares can push them out of [0, 1].
    """
    steps = np.array(list(product(*[(gap, -gap) if gap > _TIE else (0.0,) for gap in gaps])))
    guess = np.r_[known, np.full(len(gaps) - 1, rates[0])]
    targets = rates - np.column_stack([np.zeros(len(steps)), steps @ shares[1]])
    first = np.tile(guess, (len(steps), 1))
    first[:, 1:] += (targets - shares @ guess) @ np.linalg.pinv(shares[:, 1:]).T
    candidates = np.stack([first, first + steps], axis=1)

    outside = abs(candidates - candidates.clip(0, 1)).sum(axis=(1, 2))
    misfit = outside + abs(first @ shares.T - targets).sum(axis=1)
    spread = np.where(misfit <= misfit.min() + _TIE, candidates.var(axis=(1, 2)), np.inf)
    return np.array(candidates[spread.argmin()])


def fairness_attack(
    mass: Reals, true: Reals, shown: Reals, sides: Groups, bands: Groups
) -> Inference:
    """Attack the parity measures of `shown`, between the two largest sides.

    Bands past the largest few are pooled.
    """
    side = _ranks(sides.sum(mass))[sides.codes]
    band = np.minimum(_ranks(bands.sum(mass * (side == 0))), MOST_BANDS - 1)[bands.codes]
    kept, width = side < 2, int(band.max()) + 1
    cells, weight = Groups((side * width + band)[kept], 2 * width), mass[kept]
    masses = cells.sum(weight).reshape(2, width)
    published = cells.mean(shown[kept], weight).reshape(2, width)
    shares = masses / masses.sum(axis=1, keepdims=True)
    gaps = abs(published[0] - published[1]) * masses.all(axis=0)
    recovered = rule_from_fairness(shares, (shares * published).sum(axis=1), gaps, published[0, 0])
    return infer(
        masses.ravel(),
        np.minimum(cells.mean(true[kept], weight), 1),
        recovered.round(9).clip(0, 1).ravel(),
        Groups(np.repeat([0, 1], width), 2),
    )


def _ranks(masses: Reals) -> Indices:
    return np.argsort(np.argsort(-masses, kind="stable"))


def private_influences(
    mass: Reals, rule: Reals, groups: Groups, values: Groups
) -> tuple[Reals, Reals]:
    """Return the QII of all private attributes on each record, and how common its values are.

    A table gives no rate for a combination that nobody has, so its group's mean stands in.
    """
    common = (values.sum(mass) / mass.sum())[values.codes]
    redrawn = groups.sum(common * rule) + (1 - groups.sum(common)) * groups.mean(rule, mass)
    return rule - redrawn[groups.codes], common


def rule_from_influences(influence: Reals, common: Reals, groups: Groups) -> Reals:
    """Recover rates from `private_influences`, taking the middle of what they leave open.

    A group's rates are its influences plus one shared term. A redraw changes a record only when
    it brings other values, so influence / (1 - common) is the rate less some other rate.
    """
    difference = ratio(influence, 1 - common)
    least = groups.max(np.maximum(difference, 0) - influence)
    most = groups.min(np.minimum(1 + difference, 1) - influence)
    return (influence + ((least + most) / 2)[groups.codes]).round(9).clip(0, 1)
