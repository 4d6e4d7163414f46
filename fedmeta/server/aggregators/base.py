"""What a server's defence is given in a round, and what it gives back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedmeta.arrays import Floats


@dataclass(frozen=True, kw_only=True)
class Updates:
    """A round's sound replies, in client order. Nothing here tells who is hostile."""

    changes: Floats  # (client, parameter), read-only
    clients: Sequence[int]  # whose each row is
    examples: Sequence[int]  # each row's weight in the plain average
    weights: Floats  # the model that the changes apply to
    round_number: int
    rng: np.random.Generator  # seeded in a simulation; in a deployment, unknown to clients
    memory: dict[str, NDArray[Any]]  # kept from round to round, and across a resume
    server_update: Callable[[], Floats]  # trains on the server's own few classes, as a client does


@dataclass(frozen=True)
class Decision:
    change: NDArray[np.floating[Any]]  # to add to the weights
    rejected: Sequence[int] = ()  # rows of `Updates.changes` that were given no part in it


class Defense(ABC):
    """Turns a round's updates into one change, in the place of the weighted average."""

    def check(self, clients: int) -> None:  # noqa: B027
        """Raise `ValueError` if the rule is undefined for rounds of this many updates."""

    @abstractmethod
    def aggregate(self, updates: Updates) -> Decision: ...
