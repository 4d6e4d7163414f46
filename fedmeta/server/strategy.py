"""Federated Reptile as a Flower Strategy."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from statistics import median_low

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy
from numpy.typing import NDArray

from fedmeta import messages
from fedmeta.arrays import Floats, length
from fedmeta.config.checks import MOST_EXAMPLES
from fedmeta.config.schema import AggregationConfig
from fedmeta.learning.models.base import Model
from fedmeta.messages import Update
from fedmeta.randomness import stream

_MOST_MEDIANS = 10


def choose_clients(seed: int, round_number: int, clients: Sequence[int], count: int) -> list[int]:
    chosen = stream(seed, "choose", round_number).choice(clients, count, replace=False)
    return sorted(chosen.tolist())


def example_cap(counts: Iterable[int], settings: AggregationConfig) -> int:
    """Return the most examples that a client is weighted by, whatever it claims."""
    return settings.max_examples or min(_MOST_MEDIANS * median_low(counts), MOST_EXAMPLES)


def capped(counts: Mapping[int, int], cap: int) -> dict[int, str]:
    return {
        client: f"its {count:,} examples count as {cap:,} (aggregation.max_examples)"
        for client, count in sorted(counts.items())
        if count > cap
    }


@dataclass
class Aggregate:
    """What came of asking a round's clients. Each dict gives a reason by client."""

    mean: NDArray[np.float64] | None = None  # of the updates; None: too few were sound
    accepted: list[int] = field(default_factory=list)
    failed: dict[int, str] = field(default_factory=dict)
    screened: dict[int, str] = field(default_factory=dict)  # sound, but kept out by a defence
    capped: dict[int, str] = field(default_factory=dict)
    norms: dict[int, float] = field(default_factory=dict)  # of the sound updates that it saw

    @property
    def rejected(self) -> dict[int, str]:
        return dict(sorted((self.failed | self.screened).items()))


@dataclass(frozen=True)
class Outcome:
    round_number: int
    weights: Floats
    aggregate: Aggregate


def screen(updates: Mapping[int, Update], max_norm: float | None) -> Aggregate:
    """Admit or reject each update by its own length, whatever the others are."""
    result = Aggregate()
    # In client order, so that a sum's bits do not depend on who answered first.
    for client, update in sorted(updates.items()):
        norm = result.norms[client] = length(update.change)
        if max_norm and norm > max_norm:
            result.screened[client] = f"its update's norm, {norm:.3g}, exceeds {max_norm:g}"
        else:
            result.accepted.append(client)
    return result


class ReptileStrategy(Strategy):
    """theta <- theta + sum_k (n_k / n) * delta_k, over the clients whose replies are sound.

    Args:
        nodes: The node id of each of the M clients that may be chosen.
        per_round: M', the clients chosen in a round.
        min_replies: M'', the sound replies without which a round yields no model.
    """

    def __init__(
        self,
        model: Model,
        nodes: Mapping[int, int],
        *,
        per_round: int,
        min_replies: int,
        seed: int,
        settings: AggregationConfig | None = None,
    ) -> None:
        self.model, self.nodes, self.seed = model, nodes, seed
        self.per_round, self.min_replies = per_round, min_replies
        self.settings = settings or AggregationConfig()
        self._weights: Floats = np.zeros(model.parameters, np.float32)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._weights = messages.unpack(self.model, arrays)
        chosen = choose_clients(self.seed, server_round, sorted(self.nodes), self.per_round)
        content = messages.train_request(arrays, config, server_round)
        return [Message(content, self.nodes[client], "train") for client in chosen]

    def read(self, reply: Message) -> Update:
        return messages.read_train_reply(self.model, reply.content)

    def average(self, updates: Mapping[int, Update]) -> Aggregate:
        if len(updates) < self.min_replies:
            return Aggregate(accepted=sorted(updates))
        counts = {client: update.examples for client, update in updates.items()}
        cap = example_cap(counts.values(), self.settings)
        result = replace(screen(updates, self.settings.max_norm), capped=capped(counts, cap))
        total, examples = np.zeros(self.model.parameters), 0
        for update in (updates[client] for client in result.accepted):
            total += np.float64(min(update.examples, cap)) * update.change
            examples += min(update.examples, cap)
        result.mean = total / max(examples, 1)
        return result

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        clients: dict[int, int] = {node: client for client, node in self.nodes.items()}
        updates = {}
        for reply in replies:
            with suppress(KeyError, ValueError):
                updates[clients[reply.metadata.src_node_id]] = self.read(reply)
        if (mean := self.average(updates).mean) is None:
            return None, None
        return messages.pack(self.model, (self._weights + mean).astype(np.float32)), MetricRecord()

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Ask for nothing: a round's model is measured by the experiment, which has the trigger."""
        return []

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return None

    def summary(self) -> None:
        counts = self.per_round, len(self.nodes), self.min_replies
        logging.getLogger("fedmeta").info("Reptile: %d of %d clients, %d replies needed", *counts)
