"""Client 5 shares cohort 2 with client 2. Nothing that it does may reach cohorts 0 and 1."""

import threading
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pytest
from flwr.app import Error, Message

from fedmeta.core.errors import RunError
from fedmeta.federation.clients.app import create_client_app
from fedmeta.federation.defenses.base import DEFENSES
from fedmeta.federation.messages import Task
from fedmeta.federation.server.app import Server
from fedmeta.federation.server.cohorts import Cohorts
from fedmeta.federation.server.federation import Federation
from fedmeta.federation.server.planned import PlannedExchange
from fedmeta.federation.server.roster import Roster
from fedmeta.federation.server.rounds import Patience, Round
from fedmeta.federation.server.settings import AggregationConfig
from fedmeta.learning.state import ReptileConfig
from fedmeta.models.conv4 import Conv4
from fedmeta.runtime.grids import node_of
from fedmeta.runtime.local import LocalGrid

MODEL, ROUNDS = Conv4(2, 8), range(1, 4)


@dataclass
class Site:
    """It pulls the weights half of the way to a point of its own."""

    index: int
    examples: int
    before: object = lambda: None
    change: object = None
    limits: dict = field(default_factory=dict)
    secure_only = False

    def plugin(self, kind):
        return None

    def train(self, request):
        self.before()
        if self.change is not None:
            return np.full_like(request.weights, self.change)
        aim = np.random.default_rng(self.index).random(MODEL.parameters, np.float32)
        return (aim - request.weights) / 2


def sites():
    return [Site(index, 10 + index) for index in range(6)]


def train(sites, around=lambda message, answer: answer(), defense="none", seconds=None, **settings):
    """Return each round's outcome. `around` stands between the server and client 5."""
    honest = create_client_app(lambda node: sites[node.node_config["partition-id"]])

    def app(message, node):
        answer = partial(honest, message, node)
        return around(message, answer) if node.node_config["partition-id"] == 5 else answer()

    def federation(cohort):
        patience = Patience(seconds if cohort == 2 else None)
        plans = [Round(n, ReptileConfig(), [cohort, cohort + 3], 2, 2, patience) for n in ROUNDS]
        exchange = PlannedExchange(Task(MODEL, 5, 0), plans, DEFENSES[defense]())
        exchange.settings = AggregationConfig(momentum=0.5, **settings)
        exchange.connect = lambda grid: Roster(
            grid, directory=lambda c: (node_of(c), sites[c].examples), waits_again=False
        )
        return Federation(exchange)

    outcomes, start = [], np.zeros((3, MODEL.parameters), np.float32)
    server = Server(Cohorts([federation(n) for n in range(3)], {}), outcomes.append)
    with closing(LocalGrid(app, 6, 7)) as grid:
        grid.serve(server.app(start, ROUNDS))
    return outcomes


def test_each_cohort_takes_the_weighted_mean_of_its_own_clients():
    constant = [Site(index, 10 + index, change=index) for index in range(6)]
    weights = train(constant)[0].weights
    expected = [(n * (10 + n) + (n + 3) * (13 + n)) / (23 + 2 * n) for n in range(3)]
    assert weights[:, 0] == pytest.approx(expected)


@pytest.mark.parametrize("defense", ["none", "foolsgold", "bound"])
@pytest.mark.parametrize(
    "hostile",
    [{"change": 3e38}, {"change": np.nan}, {"change": -1e6, "examples": 10**9}, {"before": [].pop}],
    ids=["overflow", "nan", "heavy", "raises"],
)
def test_whatever_a_client_sends_leaves_other_cohorts_the_same_to_the_bit(defense, hostile):
    usual = train(sites(), defense=defense)[-1].weights
    attacked = train([*sites()[:5], Site(5, **{"examples": 15} | hostile)], defense=defense)
    assert attacked[-1].weights[:2].tobytes() == usual[:2].tobytes()
    assert (attacked[-1].weights[2] != usual[2]).any()
    assert np.isfinite(attacked[-1].weights).all()


def test_a_client_cannot_pass_its_refusal_off_as_the_servers_own_fault():
    words = "DefaultCPUAllocator: can't allocate memory"
    outcomes = train(sites(), lambda message, _: Message(Error(1, words), reply_to=message))
    assert [list(each.aggregate.skipped) for each in outcomes] == [[2]] * 3


def test_a_silent_client_is_waited_for_once_and_costs_only_its_own_cohort_the_rounds():
    over, honest, rounds = threading.Event(), sites(), iter(ROUNDS)
    honest[0].before = lambda: next(rounds) == ROUNDS[-1] and over.set()
    outcomes = train(honest, lambda _, answer: over.wait(20) and answer(), seconds=0.2)
    assert "still busy" in outcomes[1].aggregate.skipped[2]
    assert outcomes[-1].weights[:2].tobytes() == train(sites())[-1].weights[:2].tobytes()
    assert list(outcomes[0].aggregate.skipped) == [2]
    assert "no reply" in outcomes[0].aggregate.failed[5]
    assert not outcomes[0].weights[2].any()


@pytest.mark.slow
@pytest.mark.parametrize("sound_messages", range(4))
def test_leaving_a_secure_sum_at_any_stage_harms_no_other_cohort(sound_messages):
    sent = []

    def leave(message, answer):
        sent.append(message)
        return (
            answer() if len(sent) <= sound_messages else Message(Error(0, "no"), reply_to=message)
        )

    constant = [Site(index, 8, change=index / 4) for index in range(6)]  # exact when quantised
    usual = train(constant, name="secure", range=4.0)[-1].weights
    outcomes = train(constant, leave, name="secure", range=4.0)
    assert outcomes[-1].weights[:2].tobytes() == usual[:2].tobytes()
    assert list(outcomes[-1].aggregate.skipped) == [2]


@pytest.mark.parametrize("name", ["plain", pytest.param("secure", marks=pytest.mark.slow)])
def test_all_cohorts_train_at_once(name):
    together = threading.Barrier(6, timeout=30)
    outcomes = train([Site(index, 10, together.wait) for index in range(6)], name=name)
    assert [each.aggregate.accepted for each in outcomes] == [list(range(6))] * 3


def test_the_run_stops_if_every_cohort_fails():
    with pytest.raises(RunError, match=r"Every cohort failed round 1\..*not all finite"):
        train([Site(index, 10, change=np.nan) for index in range(6)])
