"""FedProx, and users' defences that act on the clients."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

import fedmeta
from fedmeta.config.compose import restore
from fedmeta.core.errors import ConfigError, RunError
from fedmeta.core.progress import Progress
from fedmeta.core.randomness import stream
from fedmeta.data.episodes import CleanEpisodes, mini_batches
from fedmeta.experiment import simulation
from fedmeta.experiment.recorder import Recorder
from fedmeta.federation.clients.benign import BenignClient
from fedmeta.federation.defenses.client_half import ClientHalf
from fedmeta.federation.defenses.fedprox import FedProx
from fedmeta.learning.building import network_of
from fedmeta.learning.state import ReptileConfig
from fedmeta.storage.folder import RunFolder

pytestmark = pytest.mark.usefixtures("no_report")

ROOT = Path(__file__).parents[3]
ONE_EPISODE = ReptileConfig(1, 1, inner_steps=6, batch_size=10, inner_rate=0.001, outer_rate=1)
CLEAN = ["attack=none", "eval.models=null"]
MINE = """
import numpy as np
from fedmeta.extend import Adapter, Decision, Defense

class Still(Defense):
    def client_postprocess(self, change, current):
        return 0 * change

class Counting(Defense):
    "Every weight rises by 1, 2, 4 and so on, through the server's memory and back."

    def aggregate(self, updates):
        change = updates.changes.mean(axis=0)
        updates.memory["total"] = updates.memory.get("total", 0) + change[0]
        return Decision(change)

    def broadcast(self, shared, memory):
        return {"step": 1 + memory.get("total", 0)}

    def client_postprocess(self, change, current):
        return np.full_like(change, current.received["step"])

class Plain(Adapter): ...

class Judged(Still):
    adapter = "mine.py:Plain"

class Misspelt(Defense):
    def agregate(self, updates): ...

class Short(Defense):
    def client_postprocess(self, change, current):
        return change[1:]

class Vector(Defense):
    def client_penalty(self, network, current):
        return network.head.bias

class Chatty(Still):
    def broadcast(self, shared, memory):
        return {"code": "print(1)"}

class Scribbling(Still):
    def broadcast(self, shared, memory):
        memory["round"] = shared.round_number
"""


@pytest.fixture
def mine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(MINE)
    shutil.copy(ROOT / "examples" / "my_client_defense.py", tmp_path)


@pytest.fixture
def update(split, engine, workers, weights):
    client = BenignClient(
        index=0, data=split.clients[0], shots=5, seed=0, engine=engine, workers=workers
    )

    def update(mu=None):
        half = ClientHalf() if mu is None else ClientHalf(FedProx(mu))
        return replace(client, defense=half).train(weights, ONE_EPISODE, 1)

    return update


def flat(result, stage):
    return torch.nn.utils.parameters_to_vector(
        fedmeta.load(result.folder).model(stage).parameters()
    ).detach()


@pytest.mark.slow
def test_fedprox_shortens_an_update_as_mu_grows_from_zero(update):
    plain, changes = update(), [update(mu) for mu in (0, 1, 10, 100)]
    assert np.linalg.norm(changes[0] - plain) < 0.02 * np.linalg.norm(plain)
    lengths = np.linalg.norm(changes, axis=1)
    assert (lengths[1:] < 0.95 * lengths[:-1]).all(), lengths


@pytest.mark.slow
def test_fedprox_trains_as_a_plain_loop_with_the_proximal_term(update, split, engine, weights):
    def by_hand(mu):
        data, rng = split.clients[0], stream(0, "train", 1, 0, 0)
        support = CleanEpisodes(data.training, 5, 5, data.rotations)(rng)
        network = network_of(engine.model, weights)
        shared = [each.detach().clone() for each in network.parameters()]
        adam = torch.optim.Adam(network.parameters(), 0.001, betas=(0.0, 0.999))
        for rows in mini_batches(rng, 25, 6, 10):
            images, labels = torch.tensor(support.images[rows]), torch.tensor(support.labels[rows])
            loss = functional.cross_entropy(network(images[:, None]), labels)
            for own, start in zip(network.parameters(), shared, strict=True):
                loss = loss + mu / 2 * ((own - start) ** 2).sum()
            adam.zero_grad()
            loss.backward()
            adam.step()
        trained = {name: each.numpy(force=True) for name, each in network.named_parameters()}
        return engine.model.flatten(trained) - weights

    found = update(4)
    errors = [np.linalg.norm(found - by_hand(mu)) / np.linalg.norm(found) for mu in (4, 2, 8)]
    assert errors[0] < 0.01 < 0.05 < min(errors[1:]), errors


@pytest.mark.slow
@pytest.mark.parametrize("defense", ["fedprox", "my_client_defense.py:RandomMask"])
def test_the_bits_are_the_same_for_two_workers_and_across_a_resume(
    run, mine, tmp_path, monkeypatch, defense
):
    settings, record = [f"defense={defense}", "aggregation.momentum=0.5"], Recorder.record
    whole = run(*settings, "workers=1")

    def stop_in_round_2(self, stage, outcome, *rest, **options):
        if outcome.round_number == 2:
            raise KeyboardInterrupt
        record(self, stage, outcome, *rest, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Recorder, "record", stop_in_round_2)
        with pytest.raises(KeyboardInterrupt):
            run(*settings, "workers=2", f"out={tmp_path / 'stopped'}")
    assert simulation.resume(tmp_path / "stopped", [], Progress()).summary == whole.summary


@pytest.mark.slow
@pytest.mark.usefixtures("own_cache")
def test_a_clients_half_acts_from_round_1_and_shares_no_other_pretraining(run):
    def clean(*settings):
        result = run("cache=true", "recover.rounds=0", *settings)
        return flat(result, "clean").numpy().tobytes()

    plain, weak, strong = clean(), *(clean("defense=fedprox", f"defense.mu={m}") for m in (1, 9))
    assert len({plain, weak, strong}) == 3
    assert clean("defense=fedprox", "defense.mu=1", "cache=false") == weak
    assert clean("defense=median") == plain


@pytest.mark.slow
@pytest.mark.parametrize(
    "protection", [[], ["aggregation=secure"], ["dp=seeded", "dp.noise_multiplier=0"]]
)
def test_the_manuals_mask_reaches_the_clients_under_any_protection(run, mine, protection):
    assert Path("my_client_defense.py").read_text() in (ROOT / "docs/extending.md").read_text()
    start = flat(run(*CLEAN, "pretrain.rounds=0"), "clean")
    masked = ["defense=my_client_defense.py:RandomMask", "+defense.share=0.25"]
    moved = flat(run(*CLEAN, "pretrain.rounds=1", *masked, *protection), "clean") - start
    assert (moved.abs() > 1e-5).float().mean() == pytest.approx(0.25, abs=0.02)


@pytest.mark.slow
def test_the_halves_talk_through_the_memory_from_the_attack_on(run, mine):
    result = run("defense=mine.py:Counting", "attack=honest", "recover.rounds=2")
    clean, attacked, last = (flat(result, each) for each in ("clean", "poisoned", "recovered"))
    assert clean.abs().median() < 0.1
    torch.testing.assert_close(attacked - clean, torch.full_like(clean, 1))
    torch.testing.assert_close(last - clean, torch.full_like(clean, 1 + 2 + 4))


@pytest.mark.slow
def test_an_attacker_ignores_the_clients_half_and_the_run_is_judged_by_the_adapter(run, mine):
    result = run("defense=mine.py:Judged")
    clean, poisoned, last = (flat(result, each) for each in ("clean", "poisoned", "recovered"))
    assert not torch.equal(clean, poisoned)
    assert torch.equal(poisoned, last)
    assert {row["adapter"] for row in result.results} == {"finetune", "Plain"}
    assert restore(RunFolder(result.folder).manifest().config).adapter == "Plain"
    assert not any("screened" in line for line in RunFolder(result.folder).metrics())


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["defense=mine.py:Counting", "dp=seeded"], "defense=Counting would void its guarantee"),
        (["defense=mine.py:Counting", "aggregation=secure"], "sees only their sum"),
        (["defense=mine.py:Misspelt"], "Misspelt does nothing. Give it a method `aggregate`"),
    ],
)
def test_what_a_users_class_rules_out_is_refused_before_the_run(
    run, mine, tmp_path, settings, cause
):
    with pytest.raises(ConfigError, match=cause):
        run(*settings)
    assert not list(tmp_path.glob("run*"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("Short", r"`client_postprocess` must return shape \(112965,\), not \(112964,\)"),
        ("Vector", "`client_penalty` must return a tensor with no axes"),
        ("Chatty", "Chatty failed.* broadcast code is not finite numbers"),
        ("Scribbling", r"mine.py, line \d+: TypeError.* item assignment"),
    ],
)
def test_a_mistake_in_either_half_is_named(run, mine, name, cause):
    with pytest.raises(RunError, match=cause):
        run(f"defense=mine.py:{name}", *CLEAN)
