from contextlib import closing
from dataclasses import dataclass, field

import numpy as np
import pytest

from fedmeta.federation.clients.app import create_client_app
from fedmeta.federation.defenses.base import Defense
from fedmeta.federation.messages import Task, pack
from fedmeta.federation.server.app import Server
from fedmeta.federation.server.federation import Federation
from fedmeta.federation.server.planned import PlannedExchange
from fedmeta.federation.server.roster import Roster
from fedmeta.federation.server.rounds import Patience, Round
from fedmeta.federation.server.settings import AggregationConfig
from fedmeta.learning.state import ReptileConfig
from fedmeta.models.conv4 import Conv4
from fedmeta.runtime.local import LocalGrid

MODEL = Conv4(5)
ZEROS = np.zeros(MODEL.parameters, np.float32)


@dataclass
class Constant:
    """A site that always moves the weights by `change`."""

    index: int
    examples: int
    change: object
    limits: dict = field(default_factory=dict)
    secure_only = False

    def plugin(self, kind):
        return None

    def meet(self, server_software):
        pass

    def train(self, request):
        return ZEROS + self.change


@pytest.fixture
def sites():
    """Client k has 10 (k + 1) examples, and moves every weight by k + 1."""
    return [Constant(k, 10 * (k + 1), k + 1) for k in range(3)]


@pytest.fixture
def site():
    return Constant


@pytest.fixture
def federate():
    """Run the real apps on `sites`. `around(client, message, answer)` stands in for the network.

    Returns each round's outcome. With `by_flower`, Flower's own loop takes the place of `Server`,
    and its result is returned.
    """

    def federate(
        sites,
        around=lambda client, message, answer: answer(),
        *,
        rounds=1,
        per_round=None,
        min_replies=None,
        patience=(),
        after_round=lambda outcome: None,
        grid=LocalGrid,
        connect=120,
        defense=None,
        aggregator=None,
        release=None,
        by_flower=False,
        **aggregation,
    ):
        honest = create_client_app(lambda node: sites[node.node_config["partition-id"]])

        def app(message, node):
            return around(node.node_config["partition-id"], message, lambda: honest(message, node))

        def keep(outcome):
            outcomes.append(outcome)
            after_round(outcome)

        chosen, outcomes = per_round or len(sites), []
        counts = range(len(sites)), chosen, min_replies or chosen, Patience(*patience)
        plans = [Round(n + 1, ReptileConfig(), *counts) for n in range(rounds)]
        exchange = PlannedExchange(
            Task(MODEL, 5, 0),
            plans,
            defense or Defense(),
            rule=aggregator,
            settings=AggregationConfig(**aggregation),
            connect=lambda grid: Roster(grid, connect),
        )
        with closing(grid(app, len(sites), len(sites) + 1)) as nodes:
            if by_flower:
                return exchange.strategy.start(nodes, pack(MODEL, ZEROS), rounds, timeout=60)
            nodes.serve(
                Server(Federation(exchange), keep, release=release).app(ZEROS, range(1, rounds + 1))
            )
        return outcomes

    return federate
