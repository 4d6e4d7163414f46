import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg
from safetensors.torch import load_file
from torch import nn

from fedmeta.core.errors import FedmetaError
from fedmeta.extend import Decision, Defense
from fedmeta.federation.defenses.base import DEFENSES, is_robust
from fedmeta.federation.flower_internals.grids import begin_run
from fedmeta.flower import ReptileStrategy, client_update
from fedmeta.runtime.local import LocalGrid

EXAMPLE = Path(__file__).parents[2] / "examples" / "flower_app"


def federate(strategy, train, state, rounds, clients=3):
    return result_of(strategy, train, state, rounds, clients).arrays.to_torch_state_dict()


def result_of(strategy, train, state, rounds=1, clients=3):
    """Run Flower's own loop, where `train(message, client)` answers."""
    app = ClientApp()
    app.train()(lambda message, context: train(message, context.node_config["partition-id"]))
    begin_run()
    grid = LocalGrid(app, clients, 1)
    try:
        return strategy.start(grid, ArrayRecord(state), rounds)
    finally:
        grid.close()


def adding(*amounts):
    def train(message, client):
        moved = {
            n: Array(np.asarray(a.numpy() + amounts[client]))
            for n, a in message.content["arrays"].items()
        }
        metrics = MetricRecord({"num-examples": client + 1})
        return Message(
            RecordDict({"arrays": ArrayRecord(moved), "metrics": metrics}), reply_to=message
        )

    return train


def test_the_step_has_a_rate_and_momentum_and_leaves_out_bad_replies(caplog):
    state = {"w": torch.zeros(2, 2), "running_var": torch.ones(2), "count": torch.tensor(7)}
    strategy = ReptileStrategy(rate=0.5, momentum=0.5)
    found = federate(strategy, adding(3, 6, float("nan")), state, rounds=2)
    # The weighted mean of the changes is 5, so the steps are 2.5 and 2.5 + 1.25.
    wanted = {"w": torch.full((2, 2), 6.25), "running_var": torch.full((2,), 11.0)}
    torch.testing.assert_close(dict(found), wanted | {"count": torch.tensor(7)})
    assert "is left out" in caplog.text


def test_defences_take_the_place_of_the_mean_and_see_layers():
    class OnlyBias(Defense):
        def aggregate(self, updates):
            change = np.zeros_like(updates.weights)
            updates.by_layer(change)["bias"][:] = updates.by_layer(updates.changes)["bias"].max(0)
            return Decision(change)

    state = {"weight": torch.zeros(2, 2), "bias": torch.zeros(2)}
    median = federate(ReptileStrategy(defense="median"), adding(1, 2, 100), state, 1)
    own = federate(ReptileStrategy(defense=OnlyBias()), adding(1, 2, 100), state, 1)
    assert [each.unique().item() for each in (*median.values(), *own.values())] == [2, 2, 0, 100]
    too_few = ReptileStrategy(defense="krum", defense_args={"attackers": 0})
    assert not federate(too_few, adding(1, 2, float("nan")), state, 1)  # no round gave arrays
    for options in ({"defense": "fltrust"}, {"rate": -1}, {"defense_args": {"norm": 1}}):
        with pytest.raises(FedmetaError):
            ReptileStrategy(**options)


def answering(change, metrics=lambda client: {"num-examples": 10}, key="arrays"):
    """Return clients that send what `change(state, client)` makes of the server's tensors."""

    def train(message, client):
        (sent,) = message.content.array_records.values()
        arrays = ArrayRecord(change(dict(sent.to_torch_state_dict()), client))
        content = RecordDict({key: arrays, "metrics": MetricRecord(metrics(client))})
        return Message(content, reply_to=message)

    return train


def partly_frozen():
    return {
        "frozen.weight": torch.tensor([0.1, -0.0, -torch.inf], dtype=torch.float64),
        "frozen.running_var": torch.full((3,), 1e-8),
        "weight": torch.ones(20),
        "running_var": torch.ones(3),
    }


def trained_by(state, client):
    noise = torch.randn(20, generator=torch.Generator().manual_seed(client))
    measured = torch.full((3,), 2 + client / 10)
    return state | {"weight": state["weight"] + 1 + noise / 10, "running_var": measured}


class Noisy(Defense):
    def aggregate(self, updates):
        assert list(updates.by_layer(updates.weights)) == ["weight"]
        return Decision(updates.rng.normal(size=updates.weights.shape), rejected=[0, 1, 2, 3])


class TakesOne(Defense):
    """Accepts the longest update alone, or the shortest."""

    def __init__(self, choose):
        self.choose = choose

    def aggregate(self, updates):
        row = self.choose(np.linalg.norm(updates.changes, axis=1))
        return Decision(updates.changes[row], np.delete(range(len(updates.changes)), row))


RULES = [n for n, k in DEFENSES.items() if is_robust(k) and not k.needs_root]


@pytest.mark.parametrize("defense", [*RULES, Noisy()])
def test_no_defence_moves_frozen_tensors_or_lets_one_client_ruin_statistics(defense):
    def change(state, client):
        state = trained_by(state, client)
        if client == 0:
            state["frozen.weight"][:2] += 5
            state["frozen.running_var"] += 5
            state["running_var"] = torch.tensor([0, 1e30, 2])
        return state

    start, strategy = partly_frozen(), ReptileStrategy(defense=defense, rate=2, momentum=0.5)
    found = federate(strategy, answering(change), start, rounds=2, clients=7)
    for name in ("frozen.weight", "frozen.running_var"):
        assert found[name].numpy().tobytes() == start[name].numpy().tobytes()
    assert ((found["running_var"] >= 2) & (found["running_var"] <= 2.6001)).all()
    assert not torch.equal(found["weight"], start["weight"])


@pytest.mark.parametrize(
    ("hostile", "choose", "expected"),
    [(1e6, np.argmin, 2.1), (1e6, np.argmax, 2.3), (0, np.argmax, 2.2)],
)
def test_statistics_are_the_accepted_clients_unless_those_are_far_out(hostile, choose, expected):
    def change(state, client):
        length, variance = [(9, hostile), (1, 2.1), (2, 2.2), (3, 2.3), (4, 2.4)][client]
        return {"weight": state["weight"] + length, "running_var": torch.ones(1) * variance}

    start = {"weight": torch.zeros(2), "running_var": torch.ones(1)}
    found = federate(ReptileStrategy(defense=TakesOne(choose)), answering(change), start, 1, 5)
    assert found["running_var"].item() == pytest.approx(expected)


@pytest.mark.parametrize(("name", "trained"), [("running_var", None), ("1", ["weight"])])
def test_statistics_do_not_loosen_the_clip(name, trained):
    def change(state, client):
        return {"weight": state["weight"] + (1000 if client == 0 else 1), name: state[name] + 50}

    start = {"weight": torch.zeros(4), name: torch.ones(4)}
    found = federate(ReptileStrategy(defense="clip", trained=trained), answering(change), start, 1)
    assert (found["weight"].tolist(), found[name].tolist()) == ([1] * 4, [51] * 4)


@pytest.mark.parametrize("defense", ["flame", "clip_noise"])
def test_statistics_in_a_list_of_arrays_get_no_noise(defense):
    def change(state, client):
        moves = {"0": 100, "1": 100, "2": 0.5, "3": 1e-8}  # weight, bias, mean and variance
        return state | {name: state[name] + move for name, move in moves.items()}

    layer = nn.BatchNorm1d(50)
    layer.running_var.zero_()
    listed = [tensor.numpy() for tensor in layer.state_dict().values()]
    found = federate(ReptileStrategy(defense=defense), answering(change), listed, 1)
    assert [len(found[name].unique()) > 1 for name in "0123"] == [True, True, False, False]
    assert [found["2"][0], found["3"][0]] == pytest.approx([0.5, 1e-8])


def test_trained_admits_a_tensor_that_few_clients_train(caplog):
    def change(state, client):
        return {"all": state["all"] + 1, "few": state["few"] + 3 * (client == 0)}

    def few(**options):
        strategy = ReptileStrategy(defense="clip", defense_args={"norm": 100}, **options)
        start = {"all": torch.zeros(1), "few": torch.zeros(1)}
        return federate(strategy, answering(change), start, 1)["few"].item()

    assert (few(), few(trained=["all", "few"])) == (0, 1)
    assert caplog.text.count("such as few, are ignored") == 1
    with pytest.raises(FedmetaError, match="names fwe"):
        few(trained=["fwe"])


def test_with_no_defence_honest_clients_outvote_a_change_to_what_they_froze():
    def module():
        torch.manual_seed(0)
        layers = nn.Sequential(nn.Conv2d(1, 2, 4, 4), nn.Flatten(), nn.Linear(8, 4)).double()
        layers[0].requires_grad_(False).weight /= 3  # which float32 cannot hold
        return layers

    def train(message, client):
        if client == 0:
            return answering(lambda state, _: {n: t + 1 for n, t in state.items()})(message, 0)
        classes = list(torch.rand(3, 2, 1, 8, 8))
        return client_update(message, module(), classes, inner_steps=1, batch_size=4, seed=client)

    start = module().state_dict()
    found = federate(
        ReptileStrategy(arrayrecord_key="model", configrecord_key="c"), train, start, 1
    )
    assert [name for name in start if torch.equal(found[name], start[name])] == [
        "0.weight",
        "0.bias",
    ]


class Halving(Defense):
    def client_postprocess(self, change, current):
        return change / 2


def test_client_update_applies_a_defences_client_half():
    def module():
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(1, 2, 4, 4), nn.Flatten(), nn.Linear(8, 4))

    def moved(own=None, **options):
        def train(message, client):
            return client_update(message, module(), classes, batch_size=4, seed=0, defense=own)

        found = federate(ReptileStrategy(**options), train, module().state_dict(), 1, 2)
        return float((found["0.weight"] - module()[0].weight.detach()).norm()) if found else None

    classes = list(torch.rand(3, 2, 1, 8, 8, generator=torch.Generator().manual_seed(0)))
    plain = moved()
    assert moved(defense="fedprox", defense_args={"mu": 0}) == pytest.approx(plain)
    assert moved(defense="fedprox", defense_args={"mu": 1e4}) < plain / 2
    assert moved(Halving(), defense=Halving()) == pytest.approx(plain / 2, rel=1e-4)
    assert moved(defense=Halving()) is None  # the clients lack it, and so they all fail


def most_loss(contents, key):
    return MetricRecord({"most": max(each["metrics"]["loss"] for each in contents)})


@pytest.mark.parametrize(
    ("metrics", "key", "options"),
    [
        (lambda n: {"num-examples": n + 1, "loss": n / 2, "curve": [n, 1]}, "arrays", {}),
        (lambda n: {"num-examples": 40.0 * n}, "model", {}),
        (lambda n: {"num-examples": 1000**n}, "arrays", {}),
        (lambda n: {"share": 0.1 + n / 7}, "model", {"weighted_by_key": "share"}),
        (lambda n: {"num-examples": 1}, "model", {"arrayrecord_key": "model"}),
        (lambda n: {"num-examples": n, "loss": -n}, "arrays", {"train_metrics_aggr_fn": most_loss}),
    ],
)
def test_it_does_as_fedavg_with_the_replies_that_fedavg_takes(metrics, key, options):
    def change(state, client):
        few = state["few"] + (client == 2)
        return {"all": state["all"] + client, "few": few, "running_var": torch.ones(2) * client}

    start = {name: torch.ones(2) for name in ("all", "few", "running_var", "unsent")}
    ours, theirs = (
        result_of(kind(fraction_evaluate=0.0, **options), answering(change, metrics, key), start)
        for kind in (ReptileStrategy, FedAvg)
    )
    wanted = start | dict(theirs.arrays.to_torch_state_dict())
    torch.testing.assert_close(dict(ours.arrays.to_torch_state_dict()), wanted)
    found = dict(ours.train_metrics_clientapp[1])
    assert found.pop("accepted") + found.pop("rejected") == 3
    assert found.keys() == theirs.train_metrics_clientapp[1].keys()
    for name, value in theirs.train_metrics_clientapp[1].items():
        assert found[name] == pytest.approx(value)


@pytest.mark.parametrize(
    ("tensors", "metrics", "accepted"),
    [
        ({}, {"num-examples": -1}, 2),
        ({}, {"num-examples": float("nan")}, 2),
        ({}, {"num-examples": [1]}, 2),
        ({"weight": None}, {}, 2),
        ({"weight": torch.ones(3)}, {}, 2),
        ({"weight": torch.full((2,), 1e300, dtype=torch.float64)}, {}, 2),
        ({"running_var": -torch.ones(2)}, {}, 2),
        ({}, {"loss": [9.0, 9.0]}, 3),
    ],
)
def test_one_damaged_reply_spoils_neither_weights_nor_metrics(tensors, metrics, accepted, caplog):
    def change(state, client):
        state = {name: each + 1 for name, each in state.items()} | ({} if client else tensors)
        return {name: each for name, each in state.items() if each is not None}

    train = answering(change, lambda n: {"num-examples": 1, "loss": 0.5} | ({} if n else metrics))
    start = {"weight": torch.ones(2), "running_var": torch.ones(2)}
    result = result_of(ReptileStrategy(), train, start)
    assert [each.numpy().tolist() for each in result.arrays.values()] == [[2, 2], [2, 2]]
    wanted = {"loss": 0.5, "accepted": accepted, "rejected": 3 - accepted}
    assert dict(result.train_metrics_clientapp[1]) == wanted
    assert "is left out" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["matching", "cross_entropy"])
def test_clients_learn_as_they_do_under_flowers_own_average(split, loss):
    def module():
        torch.manual_seed(0)
        layers = [nn.Conv2d(1, 16, 7, 4), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten()]
        return nn.Sequential(*layers, nn.Linear(576, 64 if loss == "matching" else 5))

    def tensors(classes):
        return [torch.tensor(each[:, None] / np.float32(255)) for each in classes]

    def train(message, client):
        classes = tensors(split.clients[client].training)
        return client_update(message, module(), classes, loss=loss, episodes=8, seed=client)

    def accuracy(state):
        (network := module().eval()).load_state_dict(state)
        layers = network if loss == "matching" else network[:-1]
        features = nn.functional.normalize(layers(torch.cat(tensors(split.meta_test[:40]))))
        nearest = (features @ features.T).fill_diagonal_(-1).argmax(1)
        return (nearest // 20 == torch.arange(800) // 20).float().mean()

    start = module().state_dict()
    ours, theirs = (
        federate(s, train, start, 1) for s in (ReptileStrategy(), FedAvg(fraction_evaluate=0))
    )
    for name in ("0.weight", "1.running_var"):
        torch.testing.assert_close(ours[name], theirs[name])
        assert not torch.equal(ours[name], start[name])
    if loss == "matching":
        assert accuracy(federate(ReptileStrategy(), train, ours, 3)) > accuracy(start) + 0.05


@pytest.mark.slow
def test_the_example_runs_under_flwr_run(spawn, free_port, tmp_path):
    pytest.importorskip("ray")
    port, home = free_port(), {"FLWR_HOME": tmp_path, "RAY_ADDRESS": "local"}
    (tmp_path / "config.toml").write_text(
        f'[superlink.own]\naddress = "127.0.0.1:{port}"\ninsecure = true\n'
    )
    flags = ["--insecure", "--simulation", "--disable-runtime-dependency-installation"]
    link = spawn("flower-superlink", *flags, "--port", port, cwd=tmp_path, **home)
    link.until("Uvicorn running")
    app, out = shutil.copytree(EXAMPLE, tmp_path / "app"), tmp_path / "model.safetensors"
    options = ["--run-config", f'rounds=2 out="{out}"', "--federation-config"]
    options.append("num-supernodes=2 client-resources-num-cpus=1")
    said = spawn("flwr", "run", app, "own", "--stream", *options, **home).finish()
    link.kill()
    assert "'accepted': " in said, said
    assert "left out" not in said
    assert load_file(out)["1.running_mean"].any()
