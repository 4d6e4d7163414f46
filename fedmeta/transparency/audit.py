"""The private audit: the true rule beside the announced one, and what attacks learn from each."""

import math
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fedmeta.core.arrays import Indices
from fedmeta.transparency import attacks
from fedmeta.transparency.announcement import (
    Announcement,
    labelled,
    measure_fairness,
    rates_at,
    tidy,
)
from fedmeta.transparency.anonymity import measure_anonymity
from fedmeta.transparency.confidence import confidences, group_priors
from fedmeta.transparency.inputs import Mask, Reals, by_outcome
from fedmeta.transparency.optimizer import trade_off
from fedmeta.transparency.records import Attribute, Records, partition
from fedmeta.transparency.rounding import outcome_bounds, steps

PRIVATE = "PRIVATE. Do not publish: this audit holds the true rule and the counts."
ATTACKS = {
    "rounding": "Rounding to 0 or 1",
    "surrogate": "Reading the rule",
    "surrogate_knowing_fidelity": "Undoing the fidelity's band",
    "whole_people": "Fractions of the known counts",
    "simple_fractions": "Simple fractions",
    "fairness": "Fairness measures",
    "qii": "Input influence (QII)",
}


@dataclass(frozen=True, eq=False)
class Audit:
    true: Records
    announcement: Announcement

    @property
    def announced(self) -> Reals:
        return self.announcement.records.rule

    @property
    def best_attack(self) -> str:
        return next(iter(self._after))

    @property
    def recovered(self) -> float:
        """The share of people whose true rate the best attack recovers."""
        return round(self._after[self.best_attack].recovered, 12)

    def headline(self) -> str:
        return (
            f"The best attack recovers the true rate of {self.recovered:.1%} of people. "
            f"Attack: {ATTACKS[self.best_attack]}."
        )

    @cached_property
    def head(self) -> dict[str, Any]:
        """The audit, less its list of records."""
        true, shown = self.true, self.announcement
        change = abs(by_outcome(self.announced) - by_outcome(true.rule)).max(axis=1)
        lone = true.groups.sizes()[true.groups.codes] == 1
        subjects: list[tuple[Attribute, ...]] = [(each,) for each in true.private]
        if len(true.private) > 1:
            subjects.append(true.private)
        return {
            "best_attack": {"name": self.best_attack, "recovered": self.recovered},
            **shown.terms(),
            "beta": tidy(self._beliefs.max()),
            "unprotected_beta": tidy(confidences(true.mass, true.rule, true.groups).max()),
            "prior_beta": tidy(group_priors(true.mass, true.groups).max()),
            "beta_of_other_groups": None if lone.all() else tidy(self._beliefs[~lone].max()),
            "mass": tidy(true.mass.sum()),
            "mass_in_single_record_groups": tidy(true.mass[lone].sum()),
            "distortion": {
                "largest": tidy(change.max()),
                "mean": tidy(np.average(change, weights=true.mass)),
                "unchanged_records": int((change < 1e-9).sum()),
            },
            "hit_rate_without_report": tidy(true.groups.max(true.mass).sum() / true.mass.sum()),
            "attacks": self._attacks(),
            "anonymity": [self._anonymity(attributes) for attributes in subjects],
            "fairness": measure_fairness(true, shown.protected, shown.given),
            "trade_off": self._trade_off(lone),
        }

    def rows(self, rows: Indices | slice) -> list[dict[str, Any]]:
        true = self.true
        outcome = self._beliefs[rows].argmax(axis=1)
        real = confidences(true.mass, true.rule, true.groups)[rows]
        columns = {
            "mass": true.mass[rows].tolist(),
            "people": true.people[rows].tolist(),
            "true": rates_at(true.rule, rows),
            "announced": rates_at(self.announced, rows),
            "confidence": self._beliefs[rows].max(axis=1).round(12).tolist(),
            "hit_rate": real[np.arange(len(real)), outcome].round(12).tolist(),
        }
        return [
            labels | dict(zip(columns, values, strict=True))
            for labels, *values in zip(labelled(true, rows), *columns.values(), strict=True)
        ]

    def most_exposed(self, count: int) -> Indices:
        return np.argsort(-self._beliefs.max(axis=1).round(12), kind="stable")[:count]

    @cached_property
    def _beliefs(self) -> Reals:
        return confidences(self.true.mass, self.announced, self.true.groups)

    @cached_property
    def _after(self) -> dict[str, attacks.Inference]:
        """Each attack's success on the announced rule, best first."""
        found = self._attack(self.announced, self.announcement.fidelity)
        return dict(sorted(found.items(), key=lambda each: -round(each[1].recovered, 12)))

    @cached_property
    def _sides(self) -> Attribute | None:
        """The public attribute whose parity measures are attacked."""
        public = self.true.public
        candidates = (each for each in (*self.announcement.protected, *public) if each in public)
        return next((each for each in candidates if len(each.labels) > 1), None)

    def _attack(self, rule: Reals, fidelity: float) -> dict[str, attacks.Inference]:
        true, kind = self.true, self.announcement.kind
        mass, groups, values = true.mass, true.groups, partition(true.private, len(true))
        real, shown = by_outcome(true.rule), by_outcome(rule)

        def score(believed: Reals) -> attacks.Inference:
            return attacks.infer(mass, real, believed, groups)

        # To err on the safe side, the attacker is told which way each rate moved. The method is
        # deterministic, so she can often find that by trying.
        low, high = outcome_bounds(shown, fidelity, kind)
        edge = np.select([real < shown - 1e-9, real > shown + 1e-9], [low, high], shown)
        band = attacks.Band(shown, edge, steps(shown, fidelity, kind))
        # Weights may be counts that the user did not declare.
        sizes = (true.people, mass) if true.weighted else (true.people,)
        counted = [score(band.whole_people(each)) for each in sizes]

        influences = attacks.private_influences(mass, shown[:, 0], groups, values)
        from_influences = attacks.rule_from_influences(*influences, groups)
        found = {
            "rounding": score(attacks.round_to_certainty(shown)),
            "surrogate": score(shown),
            "surrogate_knowing_fidelity": score(band.undone()),
            "whole_people": max(counted, key=lambda each: each.recovered),
            "simple_fractions": score(band.simple_fractions()),
            "qii": attacks.infer(mass, real[:, 0], from_influences, groups),
        }
        if self._sides:
            split = partition([self._sides], len(true))
            found["fairness"] = attacks.fairness_attack(
                mass, real[:, 0], shown[:, 0], split, values
            )
        return found

    def _attacks(self) -> dict[str, Any]:
        """Return each attack's success on the true rule and on the announced one, best first."""
        before = self._attack(self.true.rule, 1)
        results: dict[str, Any] = {
            name: {"before": _plain(before[name]), "after": _plain(after)}
            for name, after in self._after.items()
        }
        if self._sides:
            results["fairness"]["attribute"] = self._sides.name
        return results

    def _anonymity(self, attributes: tuple[Attribute, ...]) -> dict[str, Any]:
        true = self.true
        values = partition(attributes, len(true))
        ordered = len(attributes) == 1 and attributes[0].ordered
        measures = measure_anonymity(
            values.codes, groups=true.groups.codes, mass=true.mass, ordered=ordered
        )
        cells = true.groups.split_by(values)
        return {
            "attributes": [each.name for each in attributes],
            "ordered": ordered,
            **_plain(measures),
            "announced_confidence": tidy(cells.sum(self._beliefs).max()),
        }

    def _trade_off(self, lone: Mask) -> dict[str, Any]:
        """Return the least β at each fidelity. Groups of one record, stuck at 1, are left out."""
        true = self.true
        rows = lone if lone.all() else ~lone
        fidelities = np.linspace(0, 1, 41 if true.rule.ndim == 1 else 11).round(12).tolist()
        betas = trade_off(
            true.mass[rows],
            true.rule[rows],
            fidelities=fidelities,
            kind=self.announcement.kind,
            groups=true.groups.codes[rows],
        )
        return {
            "fidelity": fidelities,
            "beta": list(map(tidy, betas)),
            "omits_single_record_groups": not rows.all(),
        }


def _plain(measures: Any) -> dict[str, float | None]:
    """Return a dataclass's numbers, rounded, with None for infinity, which JSON lacks."""
    return {
        name: round(value, 12) if math.isfinite(value) else None
        for name, value in asdict(measures).items()
    }
