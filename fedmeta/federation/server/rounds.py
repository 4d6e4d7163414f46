"""A round's plan, and what came of it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median_low
from typing import NoReturn, Self

from fedmeta.core.arrays import Floats, length
from fedmeta.core.errors import ConfigError
from fedmeta.core.randomness import stream
from fedmeta.federation.server.settings import MOST_EXAMPLES, AggregationConfig
from fedmeta.learning.state import ReptileConfig

CONNECT_SECONDS = 120.0
MOST_MEDIANS = 10  # the cap on a client's example count


@dataclass(frozen=True)
class Patience:
    """Seconds to wait. None: without limit."""

    replies: float | None = None
    stragglers: float | None = None  # once enough have replied


@dataclass(frozen=True)
class Round:
    number: int
    settings: ReptileConfig  # what clients are asked to do
    available: Sequence[int]  # the clients that may be chosen
    per_round: int  # M', how many are chosen
    min_replies: int  # M'', the sound replies without which the round gives no model
    patience: Patience = field(default_factory=Patience)
    certain: Sequence[int] = ()  # under DP, clients that take part without being sampled
    undefended: bool = False  # whether the defence sits this round out


@dataclass
class Aggregate:
    """What came of asking a round's clients. Each dict gives a reason by client."""

    accepted: list[int] = field(default_factory=list)
    failed: dict[int, str] = field(default_factory=dict)
    screened: dict[int, str] = field(default_factory=dict)  # sound, but kept out by a defence
    capped: dict[int, str] = field(default_factory=dict)
    norms: dict[int, float] = field(default_factory=dict)  # of the sound updates that it saw
    skipped: dict[int, str] = field(default_factory=dict)  # by cohort: why it kept its weights

    @classmethod
    def of_cohorts(cls, parts: Sequence[Self]) -> Self:
        whole = cls(accepted=sorted(client for part in parts for client in part.accepted))
        for part in parts:
            whole.failed |= part.failed
            whole.screened |= part.screened
            whole.capped |= part.capped
            whole.norms |= part.norms
            whole.skipped |= part.skipped
        return whole

    def screen(self, changes: Mapping[int, Floats], max_norm: float | None) -> None:
        """Admit or reject each client's update by its own length, whatever the others are."""
        self.norms = {client: length(change) for client, change in changes.items()}
        for client, norm in self.norms.items():
            if max_norm and norm > max_norm:
                self.screened[client] = f"its update's norm, {norm:.3g}, exceeds {max_norm:g}"
        self.accepted = [client for client in changes if client not in self.screened]

    @property
    def rejected(self) -> dict[int, str]:
        return dict(sorted((self.failed | self.screened).items()))


@dataclass(frozen=True)
class Outcome:
    """The weights after a round. With cohorts they have a row for each."""

    round_number: int
    weights: Floats
    aggregate: Aggregate


def choose_clients(seed: int, round_number: int, clients: Sequence[int], count: int) -> list[int]:
    chosen = stream(seed, "choose", round_number).choice(clients, count, replace=False)
    return sorted(chosen.tolist())


def example_cap(counts: Iterable[int], settings: AggregationConfig) -> int:
    """Return the most examples that a client is weighted by, whatever it claims."""
    return settings.max_examples or min(MOST_MEDIANS * median_low(counts), MOST_EXAMPLES)


def capped(counts: Mapping[int, int], cap: int) -> dict[int, str]:
    return {
        client: f"its {count:,} examples count as {cap:,} (aggregation.max_examples)"
        for client, count in sorted(counts.items())
        if count > cap
    }


def no_images(*_: object) -> NoReturn:
    """Stand in for `Updates.server_update` on a server that has no images."""
    raise ConfigError("The defence needs the server's own images. In a run: defense.root=FOLDER.")


def describe(reasons: dict[int, str]) -> str:
    return " ".join(f"Client {client}: {reason}." for client, reason in sorted(reasons.items()))
