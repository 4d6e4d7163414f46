"""The attacks that decide whether a synthetic table may be published.

Each takes the real columns together with their copies, and yields a message if it succeeds.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from fedmeta.release.synthetic.inference import Inference
from fedmeta.release.synthetic.smoothing import is_mostly_kept
from fedmeta.release.synthetic.variables import Mask, Variable, group_codes, real_matches, row_codes
from fedmeta.tables.errors import listed, quoted
from fedmeta.transparency.pooling import MIN_PEOPLE

_CHANCE = 1 / MIN_PEOPLE  # the chance of picking one person from the smallest group allowed


@dataclass(frozen=True)
class Verdict:
    """What the attacks on a synthetic release found. Passing them is no formal guarantee.

    Attributes:
        disclosures: A message for each attack that succeeded, which says what would stop it.
    """

    disclosures: list[str]

    @property
    def publishable(self) -> bool:
        return not self.disclosures

    def __bool__(self) -> bool:
        return self.publishable


def judge(
    identifying: Sequence[Variable],
    sensitive: Sequence[Variable],
    keys: Sequence[str],
    *,
    unreplaced: int,
    framed: bool,
    full: bool,
) -> Verdict:
    """Run every attack.

    Args:
        keys: Sensitive columns that the intruder knows, besides the identifying ones.
        unreplaced: How many rows were left as they are.
        framed: Whether the copies' identifying values come from a frame.
        full: Whether the copies have new rows, and not the real ones in their order.
    """
    found = [*_rare_identities(identifying, framed), *_rare_categories(sensitive)]
    if unreplaced:
        found.append(f"{unreplaced:,} rows stay wholly real. Leave out --where.")
    if identifying and not full and (name := sorting_column(sensitive)):
        found.append(
            f"The table is sorted by {quoted(name)}, so a row's place in the copies shows its real "
            "value. Shuffle the table's rows first."
        )
    for target in sensitive:
        others = [each for each in sensitive if each.name in keys and each is not target]
        attempts = (_inferred_values(known, target) for known in _knowledge(identifying, others))
        found += islice(chain.from_iterable(attempts), 1)
    # The findings above make rows repeat too, and name the cause more exactly.
    found = found or list(_copied_people([*identifying, *sensitive]))
    # A smoothed number makes every row new, though the rest of the row may be copied.
    exact = [each for each in sensitive if each.labels is not None or is_mostly_kept(each.real)]
    if not found and 0 < len(exact) < len(sensitive):
        found = list(_copied_people([*identifying, *exact]))
    return Verdict(found)


def sorting_column(variables: Sequence[Variable]) -> str | None:
    """Return the name of a column by which the real rows are sorted, or nearly so."""
    for each in variables:
        values = each.real[~np.isnan(each.real)]
        shares = np.unique(values, return_counts=True)[1] / max(len(values), 1)
        # In a shuffled table, this many rows rise from the one above, and as many fall.
        by_chance = (len(values) - 1) * (1 - shares @ shares) / 2
        steps = np.diff(values)
        if min((steps > 0).sum(), (steps < 0).sum()) + 1 < _CHANCE * by_chance:
            return each.name
    return None


def _knowledge(
    identifying: Sequence[Variable], others: Sequence[Variable]
) -> Iterator[Sequence[Variable]]:
    """Yield the columns that an intruder tries: each alone, the identifying ones, and all."""
    known = [*identifying, *others]
    if len(known) > 1:
        yield from ([each] for each in known)
    if len(identifying) > 1 and others:
        yield identifying
    yield known


def _rare_rows(variables: Sequence[Variable]) -> Mask:
    codes = row_codes(each.real for each in variables)
    return np.asarray(np.bincount(codes)[codes] < MIN_PEOPLE)


def _rare_identities(identifying: Sequence[Variable], framed: bool) -> Iterator[str]:
    if not identifying:
        return
    rare = _rare_rows(identifying)
    if framed:  # only the combinations that the frame has are released
        rare &= np.isin(*group_codes(identifying))
    if not rare.any():
        return
    safe: list[Variable] = []
    for each in identifying:
        if not _rare_rows([*safe, each]).any():
            safe.append(each)
    kept = [each.name for each in safe]
    moved = [each.name for each in identifying if each.name not in kept]
    yield (
        f"In {rare.sum():,} of the real rows, the identifying values are those of fewer than "
        f"{MIN_PEOPLE} people, which can single them out. Take {listed(moved, 20)} out of "
        "--identifying. You can make such a column --sensitive, or give it broader values."
    )


def _rare_categories(sensitive: Sequence[Variable]) -> Iterator[str]:
    for each in sensitive:
        if each.labels is None:
            continue
        counts = np.bincount(each.real.astype(np.intp), minlength=len(each.labels))
        pairs = zip(each.labels, counts, strict=True)
        if rare := [str(label) for label, n in pairs if label is not None and 0 < n < MIN_PEOPLE]:
            yield (
                f"In column {quoted(each.name)}, fewer than {MIN_PEOPLE} people have "
                f"{listed(rare)}, which can single them out. Merge such categories into larger "
                "ones, empty their cells, or leave the column out."
            )


def _inferred_values(known: Sequence[Variable], target: Variable) -> Iterator[str]:
    """Report a column that the known ones give away, for most people or for whole groups."""
    attack, name = Inference(known, target), quoted(target.name)
    reads = f"An intruder who knows {listed([each.name for each in known], 20)} reads the real"
    if np.ptp(attack.real) == 0:
        yield f"Everyone has the same {name}, so the copies give it away. Leave the column out."
    elif known and attack.errors < _CHANCE * attack.blind_errors:
        yield (
            f"{reads} {name} of {attack.right.mean():.0%} of the people from the copies. "
            f"Leave out {name}, or the columns that decide it."
        )
    elif len(rows := attack.exposed_rows()):
        group = listed([_shown(each, rows[0]) for each in known], 20)
        yield (
            f"{reads} {name} of {len(rows):,} people from the copies, since nearly all of their "
            f"group share it. One such group is {group}. Merge those groups with others, or use "
            "fewer --identifying columns and --keys."
        )


def _shown(variable: Variable, row: int) -> str:
    value = variable.decode(variable.real[[row]])[0]
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def _copied_people(variables: Sequence[Variable]) -> Iterator[str]:
    """Count the synthetic rows that equal a unique real row, beyond what chance explains.

    By Good and Turing's estimate, new people from the same population would repeat a unique row
    about as often as real rows occur exactly twice.
    """
    real, drawn = real_matches(variables)
    copied, by_chance = (drawn == 1).mean(), (real == 2).mean()
    if copied - by_chance > _CHANCE:
        yield (
            f"{copied:.0%} of the synthetic rows equal the row of exactly one real person in "
            f"{listed([each.name for each in variables], 20)}, where chance explains "
            f"{by_chance:.0%}. Use fewer or coarser columns, or try --method linear."
        )
