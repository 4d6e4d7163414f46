"""People merged into records: one for each combination of public and private values."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fedmeta.core import series
from fedmeta.core.arrays import Indices
from fedmeta.core.errors import printable
from fedmeta.transparency.inputs import (
    Groups,
    Mask,
    Reals,
    TransparencyError,
    checked_mass,
    checked_rule,
    is_blank,
    ratio,
)

MOST_ATTRIBUTES = 30
MOST_OUTCOMES = 20
MOST_MASS = 1e15
MISSING = "?"  # the table reader takes this text for missing, so no other label equals it


@dataclass(frozen=True, eq=False)
class Attribute:
    """A column of labels. `codes` index `labels`, whose order is a scale if `ordered`."""

    name: str
    labels: tuple[str, ...]
    codes: Indices
    ordered: bool = False

    @classmethod
    def from_labels(cls, name: str, values: Any) -> "Attribute":
        cells = series.objects(values) if series.is_pandas(values) else values
        texts = [MISSING if is_blank(value) else str(value) for value in cells]
        ordered = series.is_categorical(values) and bool(values.dtype.ordered)
        scale = [str(each) for each in values.dtype.categories] if ordered else []
        labels = tuple(dict.fromkeys([*scale, *sorted(set(texts), key=_natural)]))
        code = {label: number for number, label in enumerate(labels)}
        codes = np.array([code[text] for text in texts], np.int64)
        return cls(str(name), labels, codes, ordered and len(labels) == len(scale))

    def at(self, rows: Indices) -> "Attribute":
        """Keep some rows, and only the labels that they use."""
        used, codes = np.unique(self.codes[rows], return_inverse=True)
        return replace(self, labels=tuple(self.labels[code] for code in used), codes=codes)

    def texts(self, rows: Indices | slice) -> list[str]:
        return [self.labels[code] for code in self.codes[rows].tolist()]


def _natural(label: str) -> tuple[list[str], str]:
    """Sort `site 2` before `site 10`."""
    return [p.zfill(20) if p.isdigit() else p for p in re.split(r"(\d+)", label)], label


def partition(attributes: Iterable[Attribute], size: int) -> Groups:
    """Group the rows that agree on every attribute, in the order of the labels."""
    groups = Groups.of(None, size)
    for attribute in attributes:
        groups = groups.split_by(Groups(attribute.codes, len(attribute.labels)))
    return groups


@dataclass(frozen=True, eq=False)
class Records:
    """A table of decisions, ready for `write_report`. Build it with `from_rows`."""

    public: tuple[Attribute, ...]
    private: tuple[Attribute, ...]
    mass: Reals
    rule: Reals
    outcomes: tuple[str, ...]  # the positive one alone for a binary rule
    people: Reals  # what the least size counts
    weighted: bool  # the masses are weights, and each row is taken for one person
    heaviest: Reals  # the greatest mass of one person in each record

    @classmethod
    def from_rows(
        cls,
        public: Mapping[str, Sequence[str]],
        private: Mapping[str, Sequence[str]],
        decision: ArrayLike,
        *,
        mass: ArrayLike | None = None,
        people: ArrayLike | None = None,
        outcome: str | Sequence[str] = "approved",
    ) -> "Records":
        """Merge rows with equal attributes. Rows without mass are left out.

        Args:
            public: Each row's label, by attribute, for what anyone may know. It may be empty.
            private: The same for what must stay uncertain.
            decision: Each row's rate of the positive outcome, from 0 to 1; or a row of rates
                over more outcomes.
            mass: Each row's weight, such as a survey's. Default: its people.
            people: The number of people in each row, for an aggregated table. Default: one.
            outcome: The positive outcome's name, or a name for each column of `decision`.
        """
        given = [*public.items(), *private.items()]
        values = [each for _, each in given]
        *columns, decision, mass, people = series.aligned(*values, decision, mass, people)
        attributes = list(map(Attribute.from_labels, [name for name, _ in given], columns))
        split = len(list(public))
        outcomes = (outcome,) if isinstance(outcome, str) else tuple(outcome)
        return cls.merge(attributes[:split], attributes[split:], decision, mass, people, outcomes)

    @classmethod
    def merge(
        cls,
        public: Sequence[Attribute],
        private: Sequence[Attribute],
        decision: ArrayLike,
        mass: ArrayLike | None,
        people: ArrayLike | None,
        outcomes: tuple[str, ...],
        heaviest: Reals | None = None,
    ) -> "Records":
        rates = checked_rule(decision, "decision")
        counts = checked_mass(people, len(rates), "people")
        masses = counts if mass is None else checked_mass(mass, len(rates))
        if (counts % 1).any():
            raise TransparencyError("people must be whole numbers. Give weights as mass.")
        check_names([each.name for each in public], [each.name for each in private])
        for attribute in (*public, *private):
            if len(attribute.codes) != len(rates):
                raise TransparencyError(
                    f"The attribute {printable(attribute.name)!r} has {len(attribute.codes):,} "
                    f"labels, but there are {len(rates):,} decisions."
                )
        if not len(set(outcomes)) == len(outcomes) == rates[0].size <= MOST_OUTCOMES:
            raise TransparencyError(
                f"outcome must give each column of decision its own name, {MOST_OUTCOMES} at most."
            )
        if masses.max() > MOST_MASS:
            raise TransparencyError(f"A mass is above {MOST_MASS:g}. Scale the masses down.")

        present = (masses > 0) & (counts > 0)
        if not present.any():
            raise TransparencyError("No row has both people and a positive mass.")
        heaviest = ratio(masses, counts) if heaviest is None else heaviest
        merged = partition([*public, *private], len(rates)).only(present)
        rows = np.flatnonzero(present)[merged.members()]
        return cls(
            tuple(attribute.at(rows) for attribute in public),
            tuple(attribute.at(rows) for attribute in private),
            merged.sum(masses[present]),
            np.minimum(merged.mean(rates[present], masses[present]), 1),
            outcomes,
            merged.sum(counts[present]),
            weighted=mass is not None and people is None,
            heaviest=merged.max(heaviest[present]),
        )

    def relabelled(self, public: Sequence[Attribute], private: Sequence[Attribute]) -> "Records":
        """Give the records coarser attributes, and merge those that become alike."""
        merged = Records.merge(
            public, private, self.rule, self.mass, self.people, self.outcomes, self.heaviest
        )
        return replace(merged, weighted=self.weighted)

    def without(self, attribute: Attribute) -> "Records":
        return self.relabelled(
            [each for each in self.public if each is not attribute],
            [each for each in self.private if each is not attribute],
        )

    def dominated(self, cells: Groups) -> Mask:
        """Return the cells in which one person has most of the mass, and so decides the rate."""
        return np.asarray(2 * cells.max(self.heaviest) > cells.sum(self.mass))

    def __len__(self) -> int:
        return len(self.mass)

    @cached_property
    def groups(self) -> Groups:
        return partition(self.public, len(self))

    def named(self, names: Iterable[str]) -> tuple[Attribute, ...]:
        known = {attribute.name: attribute for attribute in (*self.public, *self.private)}
        try:
            return tuple(known[name] for name in dict.fromkeys(names))
        except KeyError as error:
            raise TransparencyError(
                f"Fairness is measured over the rule's attributes, and {printable(error)} is "
                f"not one. List it as public or private, or choose from: "
                f"{printable(', '.join(known))}."
            ) from None


def check_names(public: Sequence[str], private: Sequence[str]) -> None:
    names = [*public, *private]
    if not private:
        raise TransparencyError("Name at least one private attribute: it is what beta protects.")
    if len(names) > MOST_ATTRIBUTES:
        raise TransparencyError(
            f"There are {len(names):,} attributes, and the limit is {MOST_ATTRIBUTES}. Use fewer."
        )
    for name in names:
        if names.count(name) > 1:
            raise TransparencyError(
                f"{printable(name)!r} is named twice. List it once, as public or as private."
            )
