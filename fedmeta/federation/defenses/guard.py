"""Calling a defence on the server, ours or a user's, and checking what it returns."""

import numpy as np

from fedmeta.core.errors import ConfigError, RunError
from fedmeta.core.plugins import CUSTOM, Plugin, blaming, label_of
from fedmeta.federation.defenses.base import DEFENSES, Decision, Defense, Updates, traits_of


def name_of(defense: Defense) -> str:
    """Return what a config calls a defence. A user's subclass of one of ours is `custom` too."""
    return next((name for name, kind in DEFENSES.items() if kind is type(defense)), CUSTOM)


def label(defense: Defense, plugin: Plugin | None = None) -> str:
    if plugin:
        return label_of(plugin.name)
    return type(defense).__name__ if (name := name_of(defense)) == CUSTOM else name


def require_some_part(kind: type[Defense]) -> None:
    """A misspelt method would otherwise leave a run undefended in silence."""
    if not any(traits_of(kind).values()):
        raise ConfigError(
            f"The defence {kind.__name__} does nothing. Give it a method `aggregate`, "
            "`client_penalty` or `client_postprocess`, or an `adapter`."
        )


def check_round(defense: Defense, clients: int, plugin: Plugin | None = None) -> None:
    """Raise `ConfigError` if the rule is undefined for a round of so many updates."""
    with blaming(plugin):
        try:
            defense.check(clients)
        except ValueError as error:  # the documented way to refuse, and so no fault
            raise ConfigError(
                f"defense={label(defense, plugin)} is undefined for a round of {clients} updates: "
                f"{str(error).rstrip('.')}."
            ) from error


def decide(defense: Defense, updates: Updates, plugin: Plugin | None = None) -> Decision:
    """Return the rule's decision, with its change as a new array of float64."""
    with blaming(plugin):
        decision = defense.aggregate(updates)
        if not isinstance(decision, Decision):
            raise TypeError(f"`aggregate` must return a Decision, not {type(decision).__name__}")
        change, rows = np.array(decision.change, np.float64), np.asarray(decision.rejected)
        if change.shape != (wanted := updates.weights.shape):
            raise TypeError(f"the change must have shape {wanted}, not {change.shape}")
        if rows.size and (
            rows.dtype.kind not in "iu" or not set(rows.tolist()) <= {*range(len(updates.clients))}
        ):
            raise TypeError("`rejected` must list row numbers of `changes`")
        for name, value in updates.memory.items():
            if not isinstance(name, str) or np.asarray(value).dtype.kind not in "biuf":
                raise TypeError(f"`memory` holds arrays of numbers by name, and {name!r} is none")
            updates.memory[name] = np.asarray(value)  # as a resumed run will find it
    if not np.isfinite(change).all():
        raise RunError(f"In round {updates.round_number}, the defence's change is not finite.")
    return Decision(change, rows.tolist())
