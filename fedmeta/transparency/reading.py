"""Reading a user's table into records, with numbers and dates put in bins."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedmeta.core.arrays import Indices
from fedmeta.tables import Column, Table, TableError, cells, numbers
from fedmeta.tables.errors import quoted
from fedmeta.transparency import binning
from fedmeta.transparency.inputs import Mask, Reals
from fedmeta.transparency.records import (
    MISSING,
    MOST_MASS,
    MOST_OUTCOMES,
    Attribute,
    Records,
    check_names,
)

FEW_VALUES = 20  # a numeric column with no more than this is not binned unless asked
DEFAULT_BINS = 4
_SERIAL_DATES = (10_000, 55_000)  # how a spreadsheet stores the days from 1927 to 2050
_IF_SERIAL = "If its numbers are a spreadsheet's dates, format them as dates and save it again."
_FAVOURABLE = ("accept", "admit", "approv", "eligible", "grant", "good", "hire", "pass", ">")

Bins = int | Sequence[float] | None  # a number of bins, their edges, or none
Note = Callable[[str], None]


@dataclass(frozen=True)
class Layout:
    """What each column of a table is for."""

    public: Sequence[str]
    private: Sequence[str]
    decision: str
    count: str | None  # each row's weight
    people: str | None  # the number of people in each row
    positive: str | None
    all_outcomes: bool
    default_bins: int | None
    few_values: int
    bins: Mapping[str, Bins]
    dates: str | None  # whether the day or the month comes first


def read_records(table: Table, layout: Layout, note: Note) -> Records:
    """Label, bin and merge a table's rows. `note` is called with each omission or choice."""
    public, private = ([table.column(n) for n in each] for each in (layout.public, layout.private))
    decision = table.column(layout.decision)
    count, people = (None if n is None else table.column(n) for n in (layout.count, layout.people))
    bins = {table.column(name).name: each for name, each in layout.bins.items()}
    sizes = {each.name: each for each in (count, people) if each is not None}
    _check_roles(public, private, [decision, *sizes.values()], bins)

    heads = np.ones(len(table)) if people is None else _people(people)
    mass = heads if count is None else _counts(count)
    rows = np.flatnonzero(~decision.missing & (mass > 0) & (heads > 0))
    if not rows.size:
        raise TableError(
            f"No row has both people and a value in column {quoted(decision.name)}. "
            "Check --decision, --count and --people."
        )
    read = _outcomes if layout.all_outcomes else _rates
    rates, outcomes = read(decision, layout.positive, note)
    if decision.missing.any():
        note(
            f"Rows left out for lack of a decision: {decision.missing.sum():,}. "
            f"The first is {decision.place(int(decision.missing.argmax()))}."
        )

    def attribute(column: Column) -> Attribute:
        choice = bins.get(column.name, layout.default_bins)
        if column.name not in bins and not _wants_bins(column, rows, layout):
            choice = None
        return _attribute(column, rows, mass, choice, layout.dates, note)

    attributes = list(map(attribute, public)), list(map(attribute, private))
    weights = None if count is None else mass[rows]
    declared = None if people is None else heads[rows]
    return Records.merge(*attributes, rates[rows], weights, declared, outcomes)


def _check_roles(
    public: list[Column], private: list[Column], others: list[Column], bins: Mapping[str, Bins]
) -> None:
    check_names([each.name for each in public], [each.name for each in private])
    attributes = [each.name for each in (*public, *private)]
    names = attributes + [each.name for each in others]
    for name in names:
        if names.count(name) > 1:
            raise TableError(f"Column {quoted(name)} has two roles. Name it in one option only.")
    for name in bins:
        if name not in attributes:
            raise TableError(f"Column {quoted(name)} has bins, but is neither public nor private.")


def _refuse(column: Column, wrong: Mask, wanted: str) -> None:
    if wrong.any():
        raise TableError(f"The value in {column.place(int(wrong.argmax()))} is not {wanted}")


def _counts(column: Column) -> Reals:
    counts = column.numbers()
    valid = (counts >= 0) & (counts <= MOST_MASS)
    _refuse(column, ~valid, f"a count from 0 to {MOST_MASS:g}. Correct it.")
    return counts


def _people(column: Column) -> Reals:
    counts = _counts(column)
    _refuse(column, counts % 1 > 0, "a whole number of people. Give weights with --count.")
    return counts


def _rates(column: Column, positive: str | None, note: Note) -> tuple[Reals, tuple[str, ...]]:
    if positive is None and column.is_numeric:
        rates = column.numbers()
        _refuse(
            column,
            (rates < 0) | (rates > 1),
            "a rate from 0 to 1. Correct it; or, if the numbers stand for outcomes, "
            "give --positive VALUE or --all-outcomes.",
        )
        return rates, (column.name,)
    labels = {cells.folded(label): label for label in column.categories()[0]}
    if positive is None and len(labels) == 2 and not labels.keys() & cells.DECISIONS.keys():
        positive = _favourable(column, labels)
        note(f"Taking {quoted(positive)} as the positive outcome. --positive names another.")
    try:
        rates = column.decisions(positive)
    except TableError as error:
        if len(labels) <= 2:
            raise
        raise TableError(f"{error} For more than two outcomes, give --all-outcomes.") from None
    return rates, (column.name if positive is None else f"{column.name}: {positive}",)


def _favourable(column: Column, labels: Mapping[str, str]) -> str:
    """Return the one label known to be favourable. The p% rule depends on it, so never guess."""
    known = [label for key, label in labels.items() if key.startswith(_FAVOURABLE)]
    if len(known) != 1:
        one, other = map(quoted, labels.values())
        raise TableError(
            f"Column {quoted(column.name)} has the outcomes {one} and {other}. Name the favourable "
            "one with --positive VALUE."
        )
    return known[0]


def _outcomes(column: Column, positive: str | None, note: Note) -> tuple[Reals, tuple[str, ...]]:
    labels, codes = column.categories()
    if not 2 <= len(labels) <= MOST_OUTCOMES:
        raise TableError(
            f"--all-outcomes takes 2 to {MOST_OUTCOMES} different values, and column "
            f"{quoted(column.name)} has {len(labels):,}. Check --decision, or merge outcomes."
        )
    first = [positive is not None and cells.folded(x) == cells.folded(positive) for x in labels]
    if positive is not None and not any(first):
        raise TableError(
            f"Column {quoted(column.name)} never has {quoted(positive)}. Correct --positive."
        )
    order = sorted(range(len(labels)), key=lambda code: not first[code])
    note(f"Outcomes: {', '.join(quoted(labels[code]) for code in order)}.")
    return (codes[:, None] == order).astype(np.float64), tuple(labels[code] for code in order)


def _wants_bins(column: Column, rows: Indices, layout: Layout) -> bool:
    """Tell whether to bin. A nearly numeric column counts, so that its stray word is reported."""
    if layout.default_bins is None:
        return False
    if column.is_numeric:
        values = column.numbers()[rows]
        return len(np.unique(values[~np.isnan(values)])) > layout.few_values
    labels = column.categories()[0]
    if len(labels) > layout.few_values and column.is_dated:
        return True
    return sum(map(numbers.is_number, labels)) > max(FEW_VALUES, 0.9 * len(labels))


def _attribute(
    column: Column, rows: Indices, mass: Reals, bins: Bins, dates: str | None, note: Note
) -> Attribute:
    if bins is None:
        labels, codes = column.categories()
        column.note_lookalikes(labels)
    else:
        if column.is_dated:
            values, name = binning.digits_of(column.times(dates, timed=False)), binning.date_name
            bins = bins if isinstance(bins, int) else list(map(binning.as_digits, bins))
        else:
            values, name = column.numbers(), binning.number_name
            if not isinstance(bins, int) and any(isinstance(e, binning.Date) for e in bins):
                raise TableError(
                    f"Column {quoted(column.name)} holds numbers, but --edges gives dates. "
                    + _IF_SERIAL
                )
        if isinstance(bins, int):
            known = rows[~column.missing[rows]]
            bins = binning.even_edges(values[known], mass[known], bins)
            edges = ", ".join(map(name, bins)) or "none"
            note(f"Column {quoted(column.name)} is binned. Edges: {edges}.")
            if ((values[known] > _SERIAL_DATES[0]) & (values[known] < _SERIAL_DATES[1])).all():
                note(f"Column {quoted(column.name)} is read as amounts. {_IF_SERIAL}")
        labels, codes = binning.binned(values, bins, name)
    codes = codes[rows]
    ordered = (column.is_numeric or bins is not None) and bool((codes >= 0).all())
    return Attribute(column.name, (*labels, MISSING), codes % (len(labels) + 1), ordered)
