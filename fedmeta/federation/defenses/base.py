"""What an aggregator is given in a round, and what it gives back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from fedmeta.core.arrays import Floats
from fedmeta.core.components import Component, Registry
from fedmeta.core.errors import ConfigError, PluginError
from fedmeta.core.settings import setting

Memory = dict[str, NDArray[Any]]


@dataclass(frozen=True, kw_only=True)
class Updates:
    """A round's sound replies, in client order. Nothing here tells who is hostile."""

    changes: Floats  # (client, parameter), read-only
    clients: Sequence[int]  # whose each row is
    examples: Sequence[float]  # each row's weight in the plain average
    weights: Floats  # the model that the changes apply to
    round_number: int
    rng: np.random.Generator  # seeded in a simulation; in a deployment, unknown to clients
    memory: Memory  # kept from round to round, and across a resume
    server_update: Callable[[], Floats]  # trains on the server's own few classes, as a client does
    _tensors: Callable[[Floats], dict[str, Floats]] = lambda vector: {"weights": vector}

    def by_layer(self, vectors: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """Return views of a flat vector under PyTorch's names and shapes.

        Of a matrix such as `changes`, each tensor has one more axis in front. Writing to the views
        of an array of your own fills it, as for a `Decision`.
        """
        if np.shape(vectors)[-1:] != self.weights.shape:
            raise ValueError(f"the last axis must have {len(self.weights):,} weights")
        return self._tensors(vectors)


@dataclass(frozen=True)
class Decision:
    change: NDArray[np.floating[Any]]  # to add to the weights
    rejected: Sequence[int] = ()  # rows of `Updates.changes` that were given no part in it


class Aggregator(Component, ABC):
    """Turns a round's updates into one change to the weights."""

    robust: ClassVar[bool] = False  # it judges single updates, so it excludes SecAgg+ and DP
    needs_root: ClassVar[bool] = False  # it calls `Updates.server_update`
    adapter: ClassVar[str | None] = None  # by which a comparison judges it; None: the algorithm's

    @abstractmethod
    def aggregate(self, updates: Updates) -> Decision: ...

    def check(self, clients: int) -> None:
        """Raise `ValueError` if the rule is undefined for rounds of this many updates."""

    def is_idle(self, clients: int) -> bool:
        """Tell whether the rule is just the mean, whatever so many updates are."""
        return False

    def label(self) -> str:
        return getattr(self, "name", type(self).__name__)


class Defense(Aggregator):
    """A robust rule, which takes the place of the weighted average."""

    robust = True


@dataclass
class ByzantineDefense(Defense):
    """A rule that is told how many hostile updates to withstand."""

    attackers: int = setting(1, "f, the hostile updates in a round to plan for.", (0, 1000))


AGGREGATORS: Registry[Aggregator] = Registry(Aggregator)


def check_round(aggregator: Aggregator, clients: int) -> None:
    """Raise `ConfigError` if the aggregator is undefined for a round of so many updates."""
    try:
        aggregator.check(clients)
    except PluginError:
        raise
    except ValueError as error:
        raise ConfigError(
            f"defense={aggregator.label()} is undefined for a round of {clients} updates: "
            f"{str(error).rstrip('.')}."
        ) from error


def left_out_by(aggregator: Aggregator) -> str:
    """Return the reason that a round's record gives for a rejection by the rule."""
    return f"the defence {aggregator.label()} left its update out"


def require_clients(rule: str, clients: int, least: int, cause: str | None = None) -> None:
    """Refuse fewer than `least` clients. `cause` is the `key=value` that asks for so many."""
    if clients < least:
        lower = f", or lower {cause.partition('=')[0]}" if cause else ""
        raise ConfigError(
            f"{rule}{f' with {cause}' if cause else ''} needs {least} or more clients in a round, "
            f"not {clients}. Raise federation.clients, .per_round or .min_replies{lower}."
        )
