"""Federated Reptile as a Flower Strategy."""

import logging
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedmeta import messages
from fedmeta.arrays import Floats
from fedmeta.learning.conv4 import Conv4
from fedmeta.randomness import stream


def choose_clients(seed: int, round_number: int, clients: Sequence[int], count: int) -> list[int]:
    chosen = stream(seed, "choose", round_number).choice(clients, count, replace=False)
    return sorted(chosen.tolist())


class ReptileStrategy(Strategy):
    """theta <- theta + sum_k (n_k / n) * delta_k, over the clients whose replies are sound.

    Args:
        nodes: The node id of each of the M clients that may be chosen.
        per_round: M', the clients chosen in a round.
        min_replies: M'', the sound replies without which a round yields no model.
    """

    def __init__(
        self, model: Conv4, nodes: Mapping[int, int], *, per_round: int, min_replies: int, seed: int
    ) -> None:
        self.model, self.nodes, self.seed = model, nodes, seed
        self.per_round, self.min_replies = per_round, min_replies
        self.accepted: list[int] = []  # in the latest round
        self.rejected: dict[int, str] = {}  # with the reason
        self._chosen: list[int] = []
        self._weights: Floats = np.zeros(model.parameters, np.float32)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._weights = messages.unpack(self.model, arrays)
        self._chosen = choose_clients(self.seed, server_round, sorted(self.nodes), self.per_round)
        content = messages.train_request(arrays, config, server_round)
        return [Message(content, self.nodes[client], "train") for client in self._chosen]

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        by_node = {reply.metadata.src_node_id: reply for reply in replies}
        self.accepted, self.rejected = [], {}
        total, examples = np.zeros(self.model.parameters), 0
        # In client order, so that the sum's bits do not depend on who answered first.
        for client in self._chosen:
            try:
                update, count = self._read(by_node.get(self.nodes[client]))
            except ValueError as error:
                self.rejected[client] = str(error)
            else:
                self.accepted.append(client)
                total += np.float64(count) * update
                examples += count
        if len(self.accepted) < self.min_replies:
            return None, None
        weights = (self._weights + total / examples).astype(np.float32)
        return messages.pack(self.model, weights), MetricRecord({messages.EXAMPLES: examples})

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Ask for nothing: the experiment measures models, since only it has the trigger."""
        return []

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return None

    def summary(self) -> None:
        counts = self.per_round, len(self.nodes), self.min_replies
        logging.getLogger("fedmeta").info("Reptile: %d of %d clients, %d replies needed", *counts)

    def _read(self, reply: Message | None) -> tuple[Floats, int]:
        if reply is None:
            raise ValueError("no reply")
        if reply.has_error():
            raise ValueError(reply.error.reason)
        return messages.read_train_reply(self.model, reply.content)
