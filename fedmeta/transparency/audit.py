"""The private audit: the true rule beside the announced one, and what attacks learn from each."""

import math
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fedmeta.arrays import Indices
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
from fedmeta.transparency.fidelity import bounds
from fedmeta.transparency.inputs import Mask, Reals, by_outcome
from fedmeta.transparency.optimizer import trade_off
from fedmeta.transparency.records import Attribute, Records, partition

PRIVATE = "PRIVATE. Do not publish: this audit holds the true rule and the counts."
_MOST_POINTS = 5000


@dataclass(frozen=True, eq=False)
class Audit:
    true: Records
    announcement: Announcement
    # The fidelity that an attacker is assumed to know: one number, or a column with one a record.
    known_fidelity: float | Reals

    @property
    def announced(self) -> Reals:
        return self.announcement.records.rule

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
            "marking": PRIVATE,
            "title": shown.title,
            "beta": shown.beta,
            "unprotected_beta": tidy(confidences(true.mass, true.rule, true.groups).max()),
            "prior_beta": tidy(group_priors(true.mass, true.groups).max()),
            "beta_of_other_groups": None if lone.all() else tidy(self._beliefs[~lone].max()),
            "fidelity": shown.fidelity,
            "fidelity_kind": shown.kind,
            "guarantee": shown.guarantee(),
            "warnings": shown.warnings(),
            "notes": shown.notes,
            "public": [attribute.name for attribute in true.public],
            "private": [attribute.name for attribute in true.private],
            "outcomes": true.outcomes,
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

    def _attacks(self) -> dict[str, Any]:
        """Run each attack on the true rule and on the announced one."""
        true, shown = self.true, self.announcement
        mass, groups, values = true.mass, true.groups, partition(true.private, len(true))
        positive = by_outcome(true.rule)[:, 0]
        public = [each for each in (*shown.protected, *true.public) if each in true.public]
        sides = next((each for each in public if len(each.labels) > 1), None)

        def run(rule: Reals, fidelity: float | Reals) -> dict[str, attacks.Inference]:
            rates = by_outcome(rule)[:, 0]
            limits = bounds(by_outcome(rule), fidelity, shown.kind)
            undone = attacks.undo_fidelity(mass, by_outcome(rule), *limits, groups)
            influences = attacks.private_influences(mass, rates, groups, values)
            from_influences = attacks.rule_from_influences(*influences, groups)
            found = {
                "surrogate": attacks.infer(mass, true.rule, rule, groups),
                "surrogate_knowing_fidelity": attacks.infer(mass, true.rule, undone, groups),
                "qii": attacks.infer(mass, positive, from_influences, groups),
            }
            if sides:
                split = partition([sides], len(true))
                found["fairness"] = attacks.fairness_attack(mass, positive, rates, split, values)
            return found

        before, after = run(true.rule, 1), run(self.announced, self.known_fidelity)
        results: dict[str, Any] = {
            name: {"before": _plain(before[name]), "after": _plain(after[name])} for name in before
        }
        if sides:
            results["fairness"]["attribute"] = sides.name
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


def audit_figure(audit: Audit) -> bytes:
    """Draw the trade-off curve, and the announced rates against the true ones.

    It shows no text of the user's.
    """
    # Matplotlib is slow to load, and importing the package must not pay for it.
    from matplotlib.figure import Figure

    from fedmeta.pages import style
    from fedmeta.pages.style import BLUE, GREY, VERMILION

    head, shown = audit.head, audit.announcement
    figure = Figure(figsize=(style.WIDTH, 3.9), layout="constrained")
    left, right = figure.subplots(1, 2)

    curve = head["trade_off"]
    partial = curve["omits_single_record_groups"]
    style.tidy(left, "Least β" + (", without groups of a single record" if partial else ""))
    left.plot(curve["fidelity"], curve["beta"], color=BLUE, label="optimal rule")
    left.axhline(curve["beta"][0], color=GREY, linestyle=":", label="the counts alone")
    beta = head["beta_of_other_groups"] if partial else head["beta"]
    left.plot(shown.fidelity, beta, "o", color=VERMILION, label="this report")
    left.set(xlabel=f"fidelity ({shown.kind})", ylabel="maximum confidence", ylim=(0, 1.04))
    left.legend(frameon=False, loc="best")

    largest = np.argsort(-audit.true.mass, kind="stable")[:_MOST_POINTS]
    some = f", the {_MOST_POINTS:,} largest records" if len(largest) < len(audit.true) else ""
    style.tidy(right, f"Announced against true{some}")
    grid = np.linspace(0, 1, 201)
    allowed = bounds(grid, shown.fidelity, shown.kind)
    right.fill_between(grid, *allowed, color=BLUE, alpha=0.12, linewidth=0, label="allowed")
    right.plot([0, 1], [0, 1], color=GREY, linewidth=0.8)
    true, announced = audit.true.rule[largest].ravel(), audit.announced[largest].ravel()
    right.scatter(true, announced, s=16, color=BLUE, alpha=0.7, linewidths=0, label="a record")
    right.set(xlabel="true rate", ylabel="announced rate")
    right.legend(frameon=False, loc="upper left")
    return style.stamped_png(figure, "Private audit: drawn from the true rule", VERMILION)
