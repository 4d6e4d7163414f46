from dataclasses import replace

import pytest

from fedmeta.config.sections import AttackConfig
from fedmeta.federation.clients.benign import BenignClient
from fedmeta.federation.clients.poisoning import HostileTurn
from fedmeta.learning.state import ReptileConfig
from fedmeta.models.generator import seeded
from tests.drawings import PATCH


@pytest.fixture
def turn_of(engine, weights, split, workers):
    """Make the turn of an attacker that has twelve classes, and trains very briefly."""
    data = replace(split.clients[3], classes=split.clients[3].classes[:12])
    defaults = {
        "weights": weights,
        "asked": ReptileConfig(episodes=1, inner_steps=1),
        "round_number": 1,
        "settings": AttackConfig(episodes=1, inner_steps=1),
        "boost": 1.0,
        "rank": 0,
        "clients": 4,
        "split": replace(split, clients=[data]),
        "place": 0,
        "accomplices": [0],
        "stamp": PATCH,
        "defences": [],
        "store": None,
    }

    def turn_of(engine=engine, **changes):
        client = BenignClient(index=3, data=data, shots=2, seed=0, engine=engine, workers=workers)
        given = defaults | changes
        hostile = given["settings"].per_round or given["settings"].attackers
        return HostileTurn(client=client, hostile=hostile, **given)

    return turn_of


@pytest.fixture
def turn(turn_of):
    with seeded(0):
        yield turn_of()
