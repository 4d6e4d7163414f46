"""The median and the trimmed mean of each parameter (Yin et al., 2018)."""

from dataclasses import dataclass

from fedmeta.flower_internals.robust import trimmed_mean
from fedmeta.server.aggregators.base import Decision, Defense, Updates
from fedmeta.server.aggregators.counts import require_clients


class Median(Defense):
    def aggregate(self, updates: Updates) -> Decision:
        return Decision(trimmed_mean(updates.changes, (len(updates.changes) - 1) // 2))


@dataclass(frozen=True)
class TrimmedMean(Defense):
    attackers: int  # values dropped from each end

    def check(self, clients: int) -> None:
        f = self.attackers
        require_clients("The trimmed mean", clients, 2 * f + 1, f"defense.attackers={f}")

    def aggregate(self, updates: Updates) -> Decision:
        self.check(len(updates.changes))
        return Decision(trimmed_mean(updates.changes, self.attackers))
