"""The publishable report. This module never receives the true rule, so it cannot print it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fedmeta.core.arrays import Indices
from fedmeta.transparency.fairness import conditional_parity, individual_bias, parity
from fedmeta.transparency.fidelity import Kind, bias_bound, bounds
from fedmeta.transparency.inputs import Reals
from fedmeta.transparency.pooling import CERTAIN, POOLED
from fedmeta.transparency.records import Attribute, Records, partition
from fedmeta.transparency.rounding import rounded_down, rounded_up

MOST_COMPARED = 2000  # individual bias compares every pair of records

ASSUMPTION = (
    "The reader is assumed to know how many people have each combination of attributes. Those "
    "counts are not printed, and every figure that depends on them is rounded. The list of "
    "combinations shows which ones occur."
)
LIMITS = (
    "This bounds confidence. It is not differential privacy.",
    "Beta limits the belief of a reader who takes the announced rates as true. The reader's "
    "guess can be right more often than that.",
    "The method is deterministic. A reader who knows the fidelity can narrow a true rate down, "
    "and can find it exactly for some small records and round rates.",
    "Beta is about all the private attributes together. One of several may be easier to guess.",
)


def tidy(number: float) -> float:
    """Drop the noise of floating point, so that 1 - 0.9 is written as 0.1."""
    return float(f"{number:.12g}")


def stated_beta(beta: float) -> float:
    """Round β up. Its exact value is a ratio of counts."""
    return 1.0 if beta > CERTAIN else rounded_up(beta, 2 if beta <= 0.99 else 3)


def labelled(records: Records, rows: Indices | slice) -> Iterator[dict[str, Any]]:
    """Yield the labels of each of some records."""
    split = len(records.public)
    for labels in zip(*(a.texts(rows) for a in (*records.public, *records.private)), strict=True):
        yield {"public": labels[:split], "private": labels[split:]}


def rates_at(rule: Reals, rows: Indices | slice) -> list[list[float]]:
    return [list(map(tidy, row)) for row in rule.reshape(len(rule), -1)[rows].tolist()]


@dataclass(frozen=True, eq=False)
class Announcement:
    records: Records  # with the announced rule in place of the true one
    beta: float  # as stated: at least the announced rule's
    fidelity: float
    kind: Kind
    protected: tuple[Attribute, ...]
    given: tuple[Attribute, ...]
    title: str
    notes: tuple[str, ...]
    min_people: int

    def guarantee(self) -> str:
        if self.kind == "delta":
            near = f"Each announced rate is within {tidy(1 - self.fidelity):g} of the true rate."
        else:
            near = (
                f"For every outcome, the announced and the true rate are each at least "
                f"{self.fidelity:g} times the other."
            )
        return (
            "A reader who knows a person's public attributes and outcome, and takes this rule as "
            f"true, has a confidence of at most {self.beta:g} in any guess of that "
            f"person's private attributes. {near} This bounds confidence. It is not differential "
            "privacy."
        )

    def pooling(self) -> str:
        said = f"Every record stands for {self.min_people:,} people or more."
        if any(POOLED in each.labels for each in (*self.records.public, *self.records.private)):
            said += (
                " Smaller ones are merged, and so are groups that would give a private value "
                f"away. {POOLED} stands for any value that is not listed with the same others. "
                "Beta takes it for one value, and parity by an attribute leaves out the people in "
                "whom that attribute is pooled."
            )
        return said

    def warnings(self) -> list[str]:
        if self.fidelity == 0:
            return ["The fidelity is 0, so the announced rule need not resemble the true one."]
        return []

    def terms(self) -> dict[str, Any]:
        """Return what both the report and its audit state."""
        return {
            "title": self.title,
            "fidelity": self.fidelity,
            "fidelity_kind": self.kind,
            "guarantee": self.guarantee(),
            "warnings": self.warnings(),
            "notes": self.notes,
            "public": [attribute.name for attribute in self.records.public],
            "private": [attribute.name for attribute in self.records.private],
            "outcomes": self.records.outcomes,
        }

    def head(self) -> dict[str, Any]:
        """Return the report, less its list of records."""
        records = self.records
        return self.terms() | {
            "beta": self.beta,
            "minimum_uncertainty": rounded_down(math.log(1 / self.beta)),
            "assumption": ASSUMPTION,
            "limits": LIMITS,
            "records": len(records),
            "groups": records.groups.count,
            "single_record_groups": int((records.groups.sizes() == 1).sum()),
            "min_people": self.min_people,
            "pooling": self.pooling(),
            "fairness": self.fairness,
        }

    def rows(self, rows: slice) -> list[dict[str, Any]]:
        pairs = zip(labelled(self.records, rows), rates_at(self.records.rule, rows), strict=True)
        return [labels | {"announced": rates} for labels, rates in pairs]

    @cached_property
    def fairness(self) -> dict[str, Any]:
        """The announced rule's fairness, rounded: an exact mean rate would show its weights."""
        measured = measure_fairness(self.records, self.protected, self.given)
        for entry in measured["parity"]:
            low, high = bounds(np.array(entry["rates"]), self.fidelity, self.kind)
            closest = max(low.max() - high.min(), 0)
            entry["bias_range"] = [rounded_down(closest), rounded_up(high.max() - low.min())]
            entry["ratio_range"] = [
                rounded_down(low.min() / high.max()) if high.max() else 1.0,
                rounded_up(high.min() / low.max()) if closest else 1.0,
            ]
            entry["rates"] = [round(rate, 2) for rate in entry["rates"]]
            for key in ("bias", "conditional_bias"):
                entry[key] = None if entry[key] is None else round(entry[key], 2)
            # Down, so that a ratio just short of the 80% rule is not shown to meet it.
            entry["ratio"] = rounded_down(entry["ratio"])
        if measured["individual_bias"] is not None:
            measured["individual_bias"] = round(measured["individual_bias"], 2)
        bound = rounded_up(bias_bound(fidelity=self.fidelity, kind=self.kind))
        return measured | {"bias_bound": bound}


def measure_fairness(
    records: Records, protected: Sequence[Attribute], given: Sequence[Attribute]
) -> dict[str, Any]:
    """Measure the rule in `records`, for each protected attribute that has two or more values."""
    entries = []
    for whole in protected:
        rows = np.flatnonzero(np.array([each != POOLED for each in whole.labels])[whole.codes])
        attribute, mass = whole.at(rows), records.mass[rows]
        if len(attribute.labels) < 2:
            continue
        others = [each for each in given if each.name != attribute.name]
        strata = partition(others, len(records)).codes[rows]
        columns = records.rule.reshape(len(records), -1)[rows].T
        for outcome, rates in zip(records.outcomes, columns, strict=True):
            overall = parity(mass, rates, protected=attribute.codes)
            within = conditional_parity(mass, rates, protected=attribute.codes, strata=strata)
            within = within[~np.isnan(within)]
            entries.append(
                {
                    "attribute": attribute.name,
                    "outcome": outcome,
                    "values": attribute.labels,
                    "rates": list(map(tidy, overall.rates)),
                    "bias": tidy(overall.bias),
                    "ratio": tidy(overall.ratio),
                    "given": [each.name for each in others],
                    "conditional_bias": tidy(within.max()) if within.size else None,
                }
            )
    return {"parity": entries, "individual_bias": _individual_bias(records)}


def _individual_bias(records: Records) -> float | None:
    """Return the individual bias. Two records' distance is the share of attributes that differ."""
    if len(records) > MOST_COMPARED:
        return None
    attributes = (*records.public, *records.private)
    unlike = np.zeros((len(records),) * 2)
    for attribute in attributes:
        unlike += attribute.codes[:, None] != attribute.codes
    return round(individual_bias(records.rule, distance=unlike / len(attributes)), 12)
