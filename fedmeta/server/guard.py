"""A server's defence at work in a run. The rule itself is in `defenses`, or is the user's."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedmeta.arrays import Floats
from fedmeta.config.schema import ReptileConfig
from fedmeta.errors import ConfigError, RunError
from fedmeta.messages import Update
from fedmeta.plugins import Plugin
from fedmeta.randomness import stream
from fedmeta.server.aggregators.base import Decision, Defense, Updates
from fedmeta.server.strategy import Aggregate


@dataclass(frozen=True, kw_only=True)
class Guard:
    rule: Defense
    name: str
    own: Plugin | None = None
    seed: int | None = None  # None: the operating system's, since real clients know the run's
    memory: dict[str, NDArray[Any]] = field(default_factory=dict)
    server_update: Callable[[Floats, ReptileConfig, int], Floats]

    @property
    def reason(self) -> str:
        return f"the defence {self.name} left its update out"

    def check(self, clients: int) -> None:
        with self._blamed():
            try:
                self.rule.check(clients)
            except ValueError as error:
                raise ConfigError(
                    f"defense={self.name} is undefined for a round of {clients} updates: "
                    f"{str(error).rstrip('.')}."
                ) from error

    def decide(
        self,
        plain: Aggregate,
        sound: Mapping[int, Update],
        cap: int,
        weights: Floats,
        settings: ReptileConfig,
        round_number: int,
    ) -> Aggregate:
        """Put the rule's change in the place of the average of the updates that `plain` took."""
        if not (clients := plain.accepted):
            return plain
        try:
            self.check(len(clients))
        except ConfigError as error:
            raise RunError(f"Round {round_number} has too few updates left. {error}") from error
        changes, shared = np.stack([sound[each].change for each in clients]), weights.view()
        changes.flags.writeable = shared.flags.writeable = False
        seeded = self.seed is not None and stream(self.seed, "defend", round_number)
        updates = Updates(
            changes=changes,
            clients=tuple(clients),
            examples=[min(sound[each].examples, cap) for each in clients],
            weights=shared,
            round_number=round_number,
            rng=seeded or np.random.default_rng(),
            memory=self.memory,
            server_update=cache(lambda: self.server_update(weights, settings, round_number)),
        )
        with self._blamed():
            change, rows = _checked(self.rule.aggregate(updates), updates)
        left_out = dict.fromkeys((clients[row] for row in rows), self.reason)
        accepted = [each for each in clients if each not in left_out]
        return replace(plain, mean=change, accepted=accepted, screened=plain.screened | left_out)

    def _blamed(self) -> AbstractContextManager[None]:
        return self.own.blamed() if self.own else nullcontext()


def _checked(decision: Decision, updates: Updates) -> tuple[NDArray[np.float64], list[int]]:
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
    return change, rows.tolist()
