from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
import pytest

from fedmeta.clients.app import create_client_app
from fedmeta.learning.models.conv4 import Conv4
from fedmeta.learning.state import ReptileConfig
from fedmeta.messages import WIDEST_LIMITS, Task
from fedmeta.runtime.local import LocalGrid
from fedmeta.server.app import Job, create_server_app
from fedmeta.server.rounds import Patience, Round
from fedmeta.server.settings import AggregationConfig

MODEL = Conv4(5)
ZEROS = np.zeros(MODEL.parameters, np.float32)


@dataclass
class Constant:
    """A site that always moves the weights by `change`."""

    index: int
    examples: int
    change: object
    limits = WIDEST_LIMITS
    secure_only = False
    own_model = None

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
    """Run the real apps on `sites`. `around(client, message, answer)` stands in for the network."""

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
        dp=None,
        released=None,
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
        job = Job(Task(MODEL, 5, 0), ZEROS, plans, keep, AggregationConfig(**aggregation), connect)
        job = replace(job, dp=dp, released=released)
        with closing(grid(app, len(sites), len(sites) + 1)) as nodes:
            nodes.serve(create_server_app(job))
        return outcomes

    return federate
