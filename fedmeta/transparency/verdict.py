"""Whether a report may be published, and what would make one pass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedmeta.core.errors import printable
from fedmeta.transparency.announcement import Announcement, stated_beta
from fedmeta.transparency.audit import Audit
from fedmeta.transparency.confidence import confidences, group_priors
from fedmeta.transparency.fidelity import Kind
from fedmeta.transparency.inputs import TransparencyError, check_choice, checked_share
from fedmeta.transparency.optimizer import greatest_fidelity
from fedmeta.transparency.pooling import MIN_PEOPLE, given_away, pooled, refuse_near_unique
from fedmeta.transparency.records import Records, partition
from fedmeta.transparency.rounding import announced_rule, rounded_down, rounded_up

MOST_RECOVERED = 0.5  # the share of people whose true rate an attack may recover
_LARGER_SIZES = (10, 20, 50, 100, 200, 500, 1000)
_PEOPLE_OPTION = (
    "The least size counts rows, because a weight does not say how many people a row holds. If "
    "the weights do count people, give them as --people in place of --count (in Python, as "
    "people= in place of mass=)."
)


@dataclass(frozen=True)
class Terms:
    """The settings of `write_report`."""

    fidelity: float | None
    beta: float | None
    kind: Kind
    title: str
    notes: tuple[str, ...]
    protected: Sequence[str] | None = None
    given: Sequence[str] | None = None
    min_people: int = MIN_PEOPLE

    def __post_init__(self) -> None:
        check_choice(self.kind, "kind", Kind)
        if (self.fidelity is None) == (self.beta is None):
            raise TransparencyError(
                "Give either a fidelity to keep or a beta to reach, and not both."
            )
        for name, share in (("fidelity", self.fidelity), ("beta", self.beta)):
            if share is not None:
                checked_share(share, name)

    def review(self, records: Records) -> Audit:
        """Announce a rule for the records as they are, and return its audit."""
        if self.fidelity is not None:
            return self._review_at(records, float(self.fidelity))
        assert self.beta is not None
        mass, rule, groups = records.mass, records.rule, records.groups.codes
        best = greatest_fidelity(mass, rule, beta=self.beta, kind=self.kind, groups=groups)
        # Rounding raises β a little, so the fidelity may have to be lower than the exact one.
        highest = rounded_down(best.fidelity)
        close = [round(highest - n / 100, 2) for n in range(6) if highest >= n / 100]
        first = None
        for fidelity in (*close, *_fidelities_below(close[-1])):
            review = self._review_at(records, fidelity)
            if review.announcement.beta <= self.beta:
                if not _faults(review):
                    return review
                first = first or review
        if first is None:
            raise TransparencyError(
                f"No rule in round numbers has beta {self.beta:g}. Ask for a little more."
            )
        return first

    def _review_at(self, records: Records, fidelity: float) -> Audit:
        rule = announced_rule(records.mass, records.rule, records.groups, fidelity, self.kind)
        exact = float(confidences(records.mass, rule, records.groups).max())
        beta = stated_beta(exact)
        if self.beta is not None and exact - 1e-9 <= self.beta < beta:
            beta = float(self.beta)
        shown = Announcement(
            records=replace(records, rule=rule),
            beta=beta,
            fidelity=fidelity,
            kind=self.kind,
            protected=records.public if self.protected is None else records.named(self.protected),
            given=records.private if self.given is None else records.named(self.given),
            title=self.title,
            notes=self.notes,
            min_people=self.min_people,
        )
        return Audit(records, shown)


@dataclass(frozen=True, eq=False)
class Verdict:
    """The judgement of one report. It is private: its figures come from the true rule."""

    review: Audit  # of the pooled records, or of all records if they cannot be pooled
    faults: tuple[str, ...]
    remedies: tuple[str, ...]

    @property
    def passed(self) -> bool:
        return not self.faults


def judge(records: Records, listed: Records | None, terms: Terms) -> Verdict:
    """Attack the report on `listed`, which are the `records` once pooled, if they can be."""
    if listed is None:
        if terms.beta is None:
            review = terms.review(records)
        else:  # unpooled, the counts alone may give more than the β that was asked for
            prior = float(group_priors(records.mass, records.groups).max())
            review = replace(terms, beta=max(terms.beta, rounded_up(prior))).review(records)
        faults = [_why_unpooled(records, terms.min_people), *_faults(review)]
    else:
        try:
            review = terms.review(listed)
        except TransparencyError as error:
            if terms.beta is None or listed is records:
                raise
            raise TransparencyError(f"{error} That is with small records pooled.") from None
        faults = _faults(review)
    may_be_counts = records.weighted and listed is not records and not (records.mass % 1).any()
    remedies = [_PEOPLE_OPTION] if may_be_counts else []
    if may_be_counts and listed is None:
        ones = np.ones(len(records))
        counted = replace(records, people=records.mass, weighted=False, heaviest=ones)
        if _passes(counted, terms):
            remedies.append("It then passes.")
        else:
            remedies += ["It then needs one more change.", *_remedies(counted, terms)]
    elif faults:
        remedies += _remedies(records, terms)
    return Verdict(review, tuple(faults), tuple(remedies))


def _faults(review: Audit) -> list[str]:
    found = []
    if review.recovered > MOST_RECOVERED:
        found.append("The best attack undoes the protection for most people.")
    shown = review.announcement.records
    large = shown.people >= review.announcement.min_people
    if (large & shown.dominated(partition([*shown.public, *shown.private], len(shown)))).any():
        found.append(
            "One row has most of its record's weight, so the rate shows that person's outcome. "
            "Trim the largest weights."
        )
    beliefs = confidences(shown.mass, shown.rule, shown.groups)
    if certain := int(given_away(shown.groups, shown.private, beliefs).sum()):
        found.append(
            f"In {certain:,} of {shown.groups.count:,} groups, a reader could be certain of a "
            "private value."
        )
    return found


def _why_unpooled(records: Records, least: int) -> str:
    if records.people.sum() < 2 * least:
        counted = "rows" if records.weighted else "people"
        return f"There are too few {counted} for two records of {least:,} each."
    return f"No two records of {least:,} people or more can be made that hide every private value."


def _remedies(records: Records, terms: Terms) -> list[str]:
    """Try one change at a time, and name the mildest of each kind that passes."""
    found = []
    for changes in (_other_fidelities, _larger_sizes, _fewer_attributes):
        for name, other_records, other_terms in changes(records, terms):
            if _passes(other_records, other_terms):
                found.append(f"It passes {name}.")
                break
    if found:
        return found
    if records.people.sum() < 2 * terms.min_people:
        return [
            f"A report needs at least {2 * terms.min_people:,} people. If a row holds several, "
            "name the column that counts them with --people."
        ]
    return [
        "No lower fidelity or larger least size passes, and neither does leaving out one "
        "attribute. A report needs records that are large, and in which people have different "
        "outcomes. Add people, or choose coarser private attributes that do not fix the outcome."
    ]


_Attempts = Iterator[tuple[str, Records, Terms]]


def _other_fidelities(records: Records, terms: Terms) -> _Attempts:
    if terms.kind == "alpha":
        yield "with delta-fidelity, without --alpha", records, replace(terms, kind="delta")
    # A β to reach has tried the lower fidelities already.
    for fidelity in _fidelities_below(terms.fidelity or 0):
        if fidelity > 0:
            yield f"with --fidelity {fidelity:g}", records, replace(terms, fidelity=fidelity)


def _larger_sizes(records: Records, terms: Terms) -> _Attempts:
    for least in _LARGER_SIZES:
        if least > max(terms.min_people, records.people.min()):
            yield f"with --min-people {least}", records, replace(terms, min_people=least)


def _fewer_attributes(records: Records, terms: Terms) -> _Attempts:
    private = records.private if len(records.private) > 1 else ()
    plain = replace(terms, protected=None, given=None)  # these may name the attribute
    for each in (*records.public, *private):
        yield f"without the attribute {printable(each.name)!r}", records.without(each), plain


def _passes(records: Records, terms: Terms) -> bool:
    try:
        refuse_near_unique(records, terms.min_people)
        listed = pooled(records, terms.min_people)
        return listed is not None and not _faults(terms.review(listed))
    except TransparencyError:  # an attribute is refused, or the β cannot be reached
        return False


def _fidelities_below(fidelity: float) -> list[float]:
    return [n / 20 for n in reversed(range(20)) if n / 20 < fidelity]
