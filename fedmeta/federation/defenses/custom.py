"""A user's `Defense`, checked."""

from abc import ABC, abstractmethod

import numpy as np

from fedmeta.core.errors import ConfigError
from fedmeta.core.plugins import CUSTOM, Plugin
from fedmeta.federation.defenses import base
from fedmeta.federation.defenses.base import Decision, Updates


class Defense(ABC):
    """Turns a round's updates into one change, in the place of the weighted average."""

    @abstractmethod
    def aggregate(self, updates: Updates) -> Decision: ...

    def check(self, clients: int) -> None:  # noqa: B027
        """Raise `ValueError` if the rule is undefined for rounds of this many updates."""


class CustomDefense(base.Defense):
    name = CUSTOM
    about = "is your own rule"

    def __init__(self, plugin: Plugin) -> None:
        self._plugin, self._rule = plugin, plugin.build(Defense)

    def label(self) -> str:
        return self._plugin.name.rpartition(".")[2]

    def check(self, clients: int) -> None:
        with self._plugin.blamed():
            try:
                self._rule.check(clients)
            except ValueError as error:  # the documented way to refuse, and so no fault
                raise ConfigError(str(error)) from error

    def aggregate(self, updates: Updates) -> Decision:
        with self._plugin.blamed():
            return checked(self._rule.aggregate(updates), updates)


def checked(decision: Decision, updates: Updates) -> Decision:
    if not isinstance(decision, Decision):
        raise TypeError(f"`aggregate` must return a Decision, not {type(decision).__name__}")
    change, rows = np.asarray(decision.change, np.float64), np.asarray(decision.rejected)
    if change.shape != updates.weights.shape:
        raise TypeError(f"the change must have shape {updates.weights.shape}, not {change.shape}")
    if rows.size and (
        rows.dtype.kind not in "iu" or not set(rows.tolist()) <= {*range(len(updates.clients))}
    ):
        raise TypeError("`rejected` must list row numbers of `changes`")
    for name, value in updates.memory.items():
        if not isinstance(name, str) or np.asarray(value).dtype.kind not in "biuf":
            raise TypeError(f"`memory` holds arrays of numbers by name, and {name!r} is not one")
        updates.memory[name] = np.asarray(value)  # as a resumed run will find it
    return Decision(change, rows.tolist())
