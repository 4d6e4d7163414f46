import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from flwr.app import Array, Message, RecordDict
from flwr.clientapp import ClientApp

from fedmeta import messages
from fedmeta.clients.app import create_client_app
from fedmeta.clients.benign import BenignClient
from fedmeta.config.schema import ReptileConfig
from fedmeta.errors import RunError
from fedmeta.learning.conv4 import Conv4
from fedmeta.runtime.local_grid import LocalGrid
from fedmeta.server.app import Round, create_server_app
from fedmeta.server.strategy import ReptileStrategy

MODEL = Conv4(5)
ZEROS = np.zeros(MODEL.parameters, np.float32)
SETTINGS = ReptileConfig(episodes=2, meta_batch=2, inner_steps=2)


class Constant:
    """Client k has 10 (k + 1) examples, and always moves every weight by k + 1."""

    model = MODEL

    def __init__(self, index):
        self.engine = self.data = self
        self.index, self.examples = index, 10 * (index + 1)

    def train(self, weights, settings, round_number):
        return ZEROS + (self.index + 1)


def federate(client_app, rounds=1, per_round=3, min_replies=3, weights=ZEROS):
    plans = [Round(n + 1, SETTINGS, range(3), per_round, min_replies) for n in range(rounds)]
    outcomes = []
    with closing(LocalGrid(client_app, 3, concurrency=3)) as grid:
        grid.serve(create_server_app(MODEL, weights, plans, 0, outcomes.append))
    return outcomes


def spoiling(spoil):
    """Return an app whose last client's training replies pass through `spoil`."""
    honest = create_client_app(Constant)

    def app(message, context):
        reply = honest(message, context)
        if context.node_config["partition-id"] == 2 and message.metadata.message_type == "train":
            spoil(reply.content)
        return reply

    return app


def set_bias(values):
    return lambda content: content["arrays"].update({"head.bias": Array(np.asarray(values))})


def test_updates_are_averaged_by_example_count():
    first, second = federate(create_client_app(Constant), rounds=2)
    np.testing.assert_allclose(first.weights, (10 * 1 + 20 * 2 + 30 * 3) / 60, rtol=1e-6)
    np.testing.assert_allclose(second.weights, 2 * first.weights, rtol=1e-6)


def test_clients_are_chosen_anew_each_round_and_repeatably():
    runs = [federate(create_client_app(Constant), 12, per_round=2, min_replies=2) for _ in "ab"]
    first, second = ([tuple(outcome.accepted) for outcome in run] for run in runs)
    assert first == second
    assert set(first) == {(0, 1), (0, 2), (1, 2)}


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (set_bias(np.full(5, np.nan, np.float32)), "not all finite"),
        (set_bias(np.zeros(1, np.float32)), "head.bias is float32(1,)"),
        (set_bias(np.zeros(5)), "head.bias is float64"),
        (lambda content: content["arrays"].pop("head.bias"), "head.bias"),
        (lambda content: content["metrics"].update({"num-examples": -3}), "num-examples"),
        (lambda content: content.pop("metrics"), "lacks"),
        (lambda content: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_bad_reply_is_left_out_if_enough_remain(spoil, reason):
    (outcome,) = federate(spoiling(spoil), min_replies=2)
    np.testing.assert_allclose(outcome.weights, (10 * 1 + 20 * 2) / 30, rtol=1e-6)
    assert reason in outcome.rejected[2]
    with pytest.raises(RunError, match=r"2 usable replies, and needs 3 .* Client 2"):
        federate(spoiling(spoil))


def test_the_strategy_also_runs_under_flowers_own_loop(engine, workers, split, weights):
    def client(index):
        data = split.clients[index]
        return BenignClient(index=index, data=data, shots=5, seed=0, engine=engine, workers=workers)

    app = create_client_app(client)
    with closing(LocalGrid(app, 3, concurrency=1)) as grid:
        nodes = dict(enumerate(grid.get_node_ids()))
        result = ReptileStrategy(MODEL, nodes, per_round=3, min_replies=3, seed=0).start(
            grid, messages.pack(MODEL, weights), 2, train_config=messages.settings_record(SETTINGS)
        )
    ours = federate(app, rounds=2, weights=weights)[-1].weights
    assert not np.array_equal(ours, weights)
    assert np.array_equal(messages.unpack(MODEL, result.arrays), ours)


def test_the_grid_leaves_out_a_late_reply_and_delivers_it_when_pulled():
    app, release = ClientApp(), threading.Event()

    @app.query()
    def slow(message, context):
        release.wait()
        return Message(RecordDict(), reply_to=message)

    with closing(LocalGrid(app, 1, concurrency=1)) as grid:
        (node,) = grid.get_node_ids()
        request = Message(RecordDict(), node, "query")
        assert grid.send_and_receive([request], timeout=0) == []
        release.set()
        grid.send_and_receive([Message(RecordDict(), node, "query")])
        (reply,) = grid.pull_messages([request.metadata.message_id])
    assert reply.metadata.reply_to_message_id == request.metadata.message_id


def test_threads_can_unpack_while_the_collector_switches_between_them():
    arrays = messages.pack(MODEL, ZEROS + 1)

    def unpack(depth):
        return unpack(depth - 1) if depth else messages.unpack(MODEL, arrays)

    thresholds = gc.get_threshold()
    gc.callbacks.append(lambda *_: time.sleep(1e-6))
    gc.set_threshold(5, 10**6, 10**6)
    try:
        with ThreadPoolExecutor(4) as threads:
            assert all((weights == 1).all() for weights in threads.map(unpack, range(8)))
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.pop()
