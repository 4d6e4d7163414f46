"""`ReptileStrategy` under Flower's own loop, and as the one strategy of a whole run."""

import numpy as np
import pytest

from fedmeta.federation import messages
from fedmeta.federation.defenses.base import DEFENSES
from fedmeta.federation.defenses.dp import SeededMean
from fedmeta.federation.server.strategy import ReptileStrategy
from fedmeta.models.conv4 import Conv4
from fedmeta.runtime.local import LocalGrid

MODEL = Conv4(5)
FIRST_TWO = (10 * 1 + 20 * 2) / 30


@pytest.fixture
def five(site):
    """Unequal clients. The last two go the same way in round 1, and then part."""

    class Wandering(site):
        def train(self, request):
            source = min(self.index, 3) if request.round_number == 1 else self.index
            rng = np.random.default_rng([source, request.round_number])
            return rng.standard_normal(MODEL.parameters, np.float32)

    return [Wandering(k, k + 1, None) for k in range(5)]


def weights_of(result):
    return messages.unpack(MODEL, result.arrays)


def counts_of(result):
    return {number: dict(counts) for number, counts in result.train_metrics_clientapp.items()}


@pytest.mark.parametrize(
    "aggregator",
    [
        DEFENSES["none"](),
        DEFENSES["foolsgold"](),
        DEFENSES["median"](),
        SeededMean(clip=1, noise_multiplier=0.5, clients=5, per_round=3, seed=0),
    ],
    ids=["mean", "foolsgold", "median", "seeded dp"],
)
def test_flowers_loop_gives_the_same_weights_as_our_server(federate, five, aggregator):
    ours = federate(five, rounds=3, aggregator=aggregator)
    theirs = federate(five, rounds=3, aggregator=aggregator, by_flower=True)
    assert ours[-1].weights.any()
    assert np.array_equal(weights_of(theirs), ours[-1].weights)
    assert counts_of(theirs) == {
        each.round_number: {
            "accepted": len(each.aggregate.accepted),
            "rejected": len(each.aggregate.rejected),
        }
        for each in ours
    }


def test_a_rule_keeps_its_memory_under_flowers_loop(federate, five):
    """Round 2's updates are unrelated, so only the memory of round 1 can count against any."""

    class Forgetful(DEFENSES["foolsgold"]):
        def aggregate(self, updates):
            updates.memory.clear()
            return super().aggregate(updates)

    def weights(rule, rounds):
        return weights_of(federate(five, rounds=rounds, aggregator=rule(), by_flower=True))

    assert np.array_equal(weights(DEFENSES["foolsgold"], 1), weights(Forgetful, 1))
    assert np.abs(weights(DEFENSES["foolsgold"], 2) - weights(Forgetful, 2)).max() > 0.1


def test_flowers_loop_adds_each_rounds_median(federate, site):
    changes = np.random.default_rng(0).standard_normal((5, MODEL.parameters), np.float32)
    sites = [site(k, k + 1, change) for k, change in enumerate(changes)]
    result = federate(sites, rounds=2, aggregator=DEFENSES["median"](), by_flower=True)
    assert np.array_equal(weights_of(result), 2 * np.sort(changes, axis=0)[2])


def test_flowers_loop_chooses_the_same_clients(federate, five):
    ours = federate(five, rounds=3, per_round=2)
    assert len({tuple(each.aggregate.accepted) for each in ours}) > 1
    theirs = federate(five, rounds=3, per_round=2, by_flower=True)
    assert np.array_equal(weights_of(theirs), ours[-1].weights)


def on_last_reply(spoil, rounds=(1, 2)):
    def around(client, message, answer):
        reply = answer()
        if client == 2 and message.content["config"].get("server-round") in rounds:
            spoil(reply.content)
        return reply

    return around


def not_finite(content):
    content["arrays"] = messages.pack(MODEL, np.full(MODEL.parameters, np.nan, np.float32))


class Losing(LocalGrid):
    """The last client's replies to Flower's loop never arrive."""

    def send_and_receive(self, messages, *, timeout=None):
        replies = super().send_and_receive(messages, timeout=timeout)
        return [reply for reply in replies if reply.metadata.src_node_id != 102]


@pytest.mark.parametrize(
    "fault",
    [
        {"around": on_last_reply(not_finite)},
        {"around": on_last_reply(lambda content: content.pop("metrics"))},
        {"around": on_last_reply(lambda content: 1 / 0)},
        {"grid": Losing},
    ],
    ids=["not finite", "malformed", "error", "missing"],
)
def test_flowers_loop_leaves_out_a_bad_or_missing_reply(federate, sites, fault):
    result = federate(sites, min_replies=2, by_flower=True, **fault)
    np.testing.assert_allclose(weights_of(result), FIRST_TWO, rtol=1e-6)
    assert counts_of(result) == {1: {"accepted": 2, "rejected": 1}}


def test_too_few_replies_leave_the_model_unchanged_under_flowers_loop(federate, sites):
    result = federate(sites, on_last_reply(not_finite, [2]), rounds=3, by_flower=True)
    assert list(counts_of(result)) == [1, 3]
    assert np.array_equal(weights_of(result), federate(sites, rounds=2)[-1].weights)


@pytest.mark.slow
def test_a_whole_run_goes_through_one_strategy_once_a_round(run, monkeypatch):
    calls, strategies = [], []

    def watch(name):
        method = getattr(ReptileStrategy, name)

        def watched(strategy, server_round, *rest):
            calls.append((server_round, name))
            strategies.append(strategy)
            return method(strategy, server_round, *rest)

        monkeypatch.setattr(ReptileStrategy, name, watched)

    names = ["configure_train", "aggregate_train"]
    for name in names:
        watch(name)
    run("defense=median")
    assert calls == [(number, name) for number in (1, 2, 3, 4) for name in names]
    assert all(strategy is strategies[0] for strategy in strategies)


@pytest.mark.parametrize("by_flower", [False, True])
def test_the_servers_rate_and_momentum_are_heavy_ball_steps(federate, sites, by_flower):
    ended = federate(sites, rounds=3, rate=2, momentum=0.5, by_flower=by_flower)
    step = 2 * (10 * 1 + 20 * 2 + 30 * 3) / 60
    weights = weights_of(ended) if by_flower else ended[-1].weights
    np.testing.assert_allclose(weights, step * (1 + 1.5 + 1.75), rtol=1e-6)


@pytest.mark.parametrize(
    ("aggregator", "spared"),
    [
        (DEFENSES["clip_noise"](), True),
        (DEFENSES["flame"](), True),
        # Where DP adds its noise must not depend on the updates.
        (SeededMean(clip=1, noise_multiplier=0.5, clients=3, per_round=3, seed=0), False),
    ],
)
def test_a_defences_noise_spares_a_tensor_that_nobody_trains(federate, site, aggregator, spared):
    change = np.ones(MODEL.parameters, np.float32)
    frozen, *trained = MODEL.shapes
    MODEL.tensors(change)[frozen][...] = 0
    (outcome,) = federate([site(k, 10, change) for k in range(3)], aggregator=aggregator)
    found = MODEL.tensors(outcome.weights)
    assert found[frozen].any() != spared
    assert all(found[name].std() > 0 for name in trained)
