"""Krum and Multi-Krum (Blanchard et al., 2017), and Bulyan (El Mhamdi et al., 2018).

An update's Krum score is the sum of its squared distances to the n - f - 2 nearest others.
"""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import pdist, squareform

from fedmeta.arrays import Floats
from fedmeta.flower_internals.robust import best_by_krum
from fedmeta.server.aggregators.base import Decision, Defense, Updates
from fedmeta.server.aggregators.counts import require_clients
from fedmeta.server.aggregators.vectors import Doubles


@dataclass(frozen=True)
class MultiKrum(Defense):
    """Average the updates of least score."""

    attackers: int
    select: int | None  # m. 1 is Krum, and None is n - f

    def check(self, clients: int) -> None:
        rule, f = "Krum" if self.select == 1 else "Multi-Krum", self.attackers
        if self.select and self.select > 2 * f + 3:
            require_clients(rule, clients, self.select, f"defense.select={self.select}")
        require_clients(rule, clients, 2 * f + 3, f"defense.attackers={f}")

    def aggregate(self, updates: Updates) -> Decision:
        self.check(n := len(updates.changes))
        chosen = best_by_krum(updates.changes, self.attackers, self.select or n - self.attackers)
        mean = updates.changes[chosen].mean(axis=0, dtype=np.float64)
        return Decision(mean, sorted(set(range(n)) - set(chosen)))


@dataclass(frozen=True)
class Bulyan(Defense):
    """Choose n - 2f updates by Krum, and average each parameter's n - 4f most central values.

    Flower's strategy scores the updates once. The paper scores those left after every choice.
    """

    attackers: int

    def check(self, clients: int) -> None:
        f = self.attackers
        require_clients("Bulyan", clients, 4 * f + 3, f"defense.attackers={f}")

    def aggregate(self, updates: Updates) -> Decision:
        self.check(n := len(updates.changes))
        distances = squareform(pdist(updates.changes, "sqeuclidean"))
        left, f = list(range(n)), self.attackers
        while len(left) > 2 * f:
            del left[_krum(distances[np.ix_(left, left)], f)]
        return Decision(_central_mean(np.delete(updates.changes, left, axis=0), n - 4 * f), left)


def _krum(distances: Doubles, attackers: int) -> int:
    # Bulyan's last choices are among too few for n - f - 2 to be positive.
    neighbours = max(1, len(distances) - attackers - 2)
    return int(np.sort(distances)[:, 1 : 1 + neighbours].sum(axis=1).argmin())


def _central_mean(rows: Floats, count: int) -> Doubles:
    """Average each column's `count` values nearest to its median."""
    ordered, n = np.sort(rows, axis=0).astype(np.float64), len(rows)
    median = (ordered[(n - 1) // 2] + ordered[n // 2]) / 2
    # They are adjacent once sorted. A window slides up while it gains a nearer value than it drops.
    window = ordered[:count]
    for start in range(n - count):
        dropped, gained = window[start % count], ordered[start + count]
        np.copyto(dropped, gained, where=gained - median < median - dropped)
    mean: Doubles = window.mean(axis=0)
    return mean
