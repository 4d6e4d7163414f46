"""Pooling records until each stands for several people, and no group gives a private value away.

Which records are pooled depends on the counts alone, and on no decision.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedmeta.core.arrays import Indices
from fedmeta.core.errors import printable
from fedmeta.transparency.inputs import Groups, Mask, Reals, TransparencyError
from fedmeta.transparency.records import Attribute, Records, partition

MIN_PEOPLE = 5  # the fewest who may stand behind a real value, here and in synthetic data
LEAST_MIN_PEOPLE = 3
POOLED = "(pooled)"
CERTAIN = 0.999  # a confidence above this is stated as 1

_MANY_VALUES, _NEAR_UNIQUE = 20, 0.75  # the share of people whose value is rare


def refuse_near_unique(records: Records, least: int) -> None:
    for attribute in (*records.public, *records.private):
        people = np.bincount(attribute.codes, records.people)
        rare = people[people < least].sum() > _NEAR_UNIQUE * people.sum()
        if len(people) > _MANY_VALUES and rare:
            hint = (
                " If the weights count people, give them as --people." if records.weighted else ""
            )
            raise TransparencyError(
                f"The values of {printable(attribute.name)!r} would single people out: it has "
                f"{len(people):,}, and most may belong to fewer than {least} people. Leave it "
                "out, or make it coarser. Numbers and dates can be binned, by --bins or --edges."
                + hint
            )


def given_away(groups: Groups, private: Sequence[Attribute], beliefs: Reals) -> Mask:
    """Return the groups in which a reader is certain of a record, or of one private value.

    `beliefs` has the reader's confidence in each row, with a column for each outcome.
    """

    def certain(values: Groups, belief: Reals) -> Mask:
        cells = groups.split_by(values)
        surest = cells.sum(belief).max(axis=1)
        return groups.max(surest[cells.codes]) > CERTAIN

    found = certain(partition(private, len(beliefs)), beliefs)
    for each in private:
        known = np.array([label != POOLED for label in each.labels])[each.codes]
        found |= certain(Groups(each.codes, len(each.labels)), beliefs * known[:, None])
    return found


def pooled(records: Records, least: int) -> Records | None:
    """Return records of `least` people or more, or None if that leaves nothing to hide among.

    A small record gives up its private values, the most varied first, until it has company. A
    group that is small, or that gives a private value away, gives up its public values likewise.
    """
    people, public, private = records.people, _Ladder(records.public), _Ladder(records.private)
    everyone = Groups.of(None, len(records))

    def failing(groups: Groups, attributes: Sequence[Attribute]) -> Mask:
        shares = records.mass / groups.sum(records.mass)[groups.codes]
        exposed = given_away(groups, attributes, shares[:, None])
        return np.asarray((exposed | _too_small(records, groups, least))[groups.codes])

    if failing(everyone, records.private).all():
        return None
    level = np.zeros(len(records), np.int64)
    while True:
        groups = public.cells(level, everyone)
        inner = _levels(groups, private, records, least)
        failed = failing(groups, private.attributes(inner))
        if not failed.any():
            break
        if (level[failed] < public.top).any():
            level += failed & (level < public.top)
        elif failed.all():
            return None
        else:
            level[_smallest(everyone, groups, people, ~failed)] = public.top
    if not level.any() and not inner.any():
        return records
    return records.relabelled(public.attributes(level), private.attributes(inner))


class _Ladder:
    """Ever coarser partitions of the rows. At level n, the n most varied attributes are pooled."""

    def __init__(self, attributes: Sequence[Attribute]) -> None:
        self._attributes, self.top = attributes, len(attributes)
        self._order = sorted(attributes, key=lambda each: -len(each.labels))
        self._steps: list[Groups] = []  # by level, without the top
        for each in reversed(self._order):
            own = Groups(each.codes, len(each.labels))
            self._steps.insert(0, self._steps[0].split_by(own) if self._steps else own)

    def cells(self, level: Indices, within: Groups) -> Groups:
        codes = np.zeros_like(level)
        for number in np.unique(level[level < self.top]):
            codes[level == number] = self._steps[number].codes[level == number]
        return within.split_by(Groups.of(codes * (self.top + 1) + level, len(level)))

    def attributes(self, level: Indices) -> list[Attribute]:
        def at_level(each: Attribute) -> Attribute:
            # An attribute with one value has nothing to give up.
            gone = (level > self._order.index(each)) & (len(each.labels) > 1)
            if not gone.any():
                return each
            labels = tuple(dict.fromkeys([*each.labels, POOLED]))
            codes = np.where(gone, labels.index(POOLED), each.codes)
            return replace(each, labels=labels, codes=codes, ordered=False)

        return list(map(at_level, self._attributes))


def _too_small(records: Records, cells: Groups, least: int) -> Mask:
    return np.asarray((cells.sum(records.people) < least) | records.dominated(cells))


def _levels(groups: Groups, ladder: _Ladder, records: Records, least: int) -> Indices:
    """Return the level at which each row has enough company in its group."""
    level = np.zeros(len(records), np.int64)
    for _ in range(ladder.top + 1):
        cells = ladder.cells(level, groups)
        small = _too_small(records, cells, least)[cells.codes]
        if not small.any():
            return level
        level += small & (level < ladder.top)
    lacks = (groups.sum(small) > 0)[groups.codes]
    level[_smallest(groups, cells, records.people, lacks & ~small)] = ladder.top
    return level


def _smallest(groups: Groups, cells: Groups, people: Reals, among: Mask) -> Mask:
    """Return the rows of each group's smallest cell, of those in `among`."""
    rank = np.argsort(np.argsort(cells.sum(people), kind="stable"))[cells.codes]
    ranks = np.where(among, rank, np.inf)
    return np.asarray(among & (ranks == groups.min(ranks)[groups.codes]))
