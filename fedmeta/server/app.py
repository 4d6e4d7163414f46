"""The Flower ServerApp. Its round loop is our own because `Strategy.start` cannot resume."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from flwr.app import Context, Message, RecordDict
from flwr.serverapp import Grid, ServerApp

from fedmeta import messages
from fedmeta.arrays import Floats
from fedmeta.config.schema import ReptileConfig
from fedmeta.errors import RunError
from fedmeta.learning.conv4 import Conv4
from fedmeta.server.strategy import ReptileStrategy

_CONNECT_SECONDS = 120


@dataclass(frozen=True)
class Round:
    number: int
    settings: ReptileConfig  # what clients are asked to do
    available: Sequence[int]
    per_round: int
    min_replies: int


@dataclass(frozen=True)
class Outcome:
    round_number: int
    weights: Floats
    accepted: list[int]
    rejected: dict[int, str]


def create_server_app(
    model: Conv4,
    weights: Floats,
    rounds: Sequence[Round],
    seed: int,
    after_round: Callable[[Outcome], None],
) -> ServerApp:
    """Return an app that trains `weights` through `rounds`, and reports each round's outcome."""
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        nodes = _identify(grid, {client for plan in rounds for client in plan.available})
        arrays = messages.pack(model, weights)
        for plan in rounds:
            strategy = ReptileStrategy(
                model,
                {client: nodes[client] for client in plan.available},
                per_round=plan.per_round,
                min_replies=plan.min_replies,
                seed=seed,
            )
            settings = messages.settings_record(plan.settings)
            requests = strategy.configure_train(plan.number, arrays, settings, grid)
            merged, _ = strategy.aggregate_train(plan.number, grid.send_and_receive(requests))
            if merged is None:
                raise RunError(
                    f"Round {plan.number} had {len(strategy.accepted)} usable replies, and needs "
                    f"{plan.min_replies} (federation.min_replies). {describe(strategy.rejected)}"
                )
            arrays = merged
            trained = messages.unpack(model, arrays)
            after_round(Outcome(plan.number, trained, strategy.accepted, strategy.rejected))

    return app


def describe(rejected: dict[int, str]) -> str:
    return " ".join(f"Client {client}: {reason}." for client, reason in rejected.items())


def _identify(grid: Grid, clients: set[int]) -> dict[int, int]:
    """Find each client's node id. Flower's ids are random, and nodes may still be connecting."""
    nodes: dict[int, int] = {}
    deadline = time.monotonic() + _CONNECT_SECONDS
    while True:
        unknown = set(grid.get_node_ids()) - set(nodes.values())
        queries = [Message(RecordDict(), node, f"query.{messages.IDENTIFY}") for node in unknown]
        for reply in grid.send_and_receive(queries, timeout=_CONNECT_SECONDS):
            if reply.has_content():
                client = reply.content.metric_records["metrics"][messages.PARTITION_ID]
                if isinstance(client, int):
                    nodes.setdefault(client, reply.metadata.src_node_id)
        if not (missing := sorted(clients - set(nodes))):
            return nodes
        if time.monotonic() > deadline:
            raise RunError(f"Clients {missing} did not connect in {_CONNECT_SECONDS} seconds.")
        time.sleep(0.1)
