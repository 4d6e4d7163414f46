"""The median and the trimmed mean of each parameter (Yin et al., 2018)."""

from fedmeta.federation.defenses.base import Decision, Defense, Updates
from fedmeta.federation.defenses.byzantine import ByzantineDefense, require_clients


class Median(Defense):
    name = "median"
    about = "takes each parameter's median"

    def is_idle(self, clients: int) -> bool:
        return clients < 3

    def aggregate(self, updates: Updates) -> Decision:
        return _trimmed(updates, (len(updates.changes) - 1) // 2)


class TrimmedMean(ByzantineDefense):
    name = "trimmed_mean"
    about = "averages each parameter without its f least and f greatest values"

    def check(self, clients: int) -> None:
        f = self.attackers
        require_clients("The trimmed mean", clients, 2 * f + 1, f"defense.attackers={f}")

    def aggregate(self, updates: Updates) -> Decision:
        return _trimmed(updates, self.attackers)


def _trimmed(updates: Updates, cut: int) -> Decision:
    from fedmeta.federation.flower_internals.robust import trimmed_mean

    return Decision(trimmed_mean(updates.changes, cut))
