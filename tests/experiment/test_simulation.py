import hashlib
import json
from itertools import product

import numpy as np
import pytest
from safetensors.numpy import load_file
from safetensors.torch import load_file as load_state

import fedmeta
from fedmeta.core.progress import Progress
from fedmeta.experiment import simulation
from fedmeta.federation.clients.benign import BenignClient
from fedmeta.federation.clients.poisoning import HostileTurn
from fedmeta.learning.building import Conv4Module
from fedmeta.models.conv4 import Conv4
from fedmeta.storage.folder import RunFolder


def weights_of(result, name):
    return Conv4(5).flatten(load_file(result.folder / "checkpoints" / f"{name}.safetensors"))


def test_the_summary_has_a_row_for_each_model_and_adapter(finished):
    summary = json.loads((finished.folder / "summary.json").read_text())
    assert (summary["format"], summary["dataset"], summary["engine"]) == (5, "glyphs", "cpu")
    assert summary["parameters"] == 112_965
    models = ["clean", "poisoned", "recovered"]
    adapters = ["finetune", "matching", "sanitize", "scratch"]
    keys = [(r["model"], r["adapter"], r["case"], r["shots"]) for r in summary["results"]]
    assert keys == list(product(models, adapters, "b", [10]))
    measures = ["accuracy", "main_accuracy", "backdoor_train", "backdoor_heldout"]
    for row, name in product(summary["results"], [*measures, "untriggered_heldout"]):
        low, high = row[f"{name}_interval"]
        assert 0 <= low <= row[name] <= high <= 1


def test_the_hash_is_of_the_final_checkpoint_which_pytorch_loads(finished):
    module = Conv4Module(Conv4(5))
    module.load_state_dict(load_state(finished.folder / "checkpoints" / "recovered.safetensors"))
    tensors = [tensor.numpy().tobytes() for _, tensor in sorted(module.state_dict().items())]
    assert hashlib.sha256(b"".join(tensors)).hexdigest() == finished.weights_sha256


def test_the_attacker_takes_part_until_it_has_attacked(finished):
    rounds = [(m["round"], m["stage"], m["clients"]) for m in RunFolder(finished.folder).metrics()]
    assert rounds == [
        (1, "pretrain", [0, 1, 2, 3]),
        (2, "pretrain", [0, 1, 2, 3]),
        (3, "attack", [0, 1, 2, 3]),
        (4, "recover", [0, 1, 2]),
    ]


@pytest.mark.usefixtures("no_report")
@pytest.mark.slow
def test_workers_and_evaluation_do_not_change_the_weights_but_the_seed_does(run, finished):
    assert run("workers=1").weights_sha256 == finished.weights_sha256
    assert run("workers=3").weights_sha256 == finished.weights_sha256
    assert run("seed=1").weights_sha256 != finished.weights_sha256


@pytest.mark.usefixtures("no_report")
@pytest.mark.slow
def test_the_reference_engine_is_repeatable_and_close_to_the_cpu_engine(run):
    short = ["attack=none", "pretrain.rounds=1", "pretrain.episodes=2", "pretrain.inner_steps=1"]
    one, two = (run(*short, "engine=reference", f"workers={count}") for count in (1, 2))
    assert one.summary["engine"] == "reference"
    assert one.weights_sha256 == two.weights_sha256
    assert np.abs(weights_of(one, "clean") - weights_of(run(*short), "clean")).mean() < 1e-5


@pytest.mark.parametrize("per_round", [4, 2])
@pytest.mark.usefixtures("no_report")
@pytest.mark.slow
def test_the_default_boost_replaces_the_model(run, per_round):
    """With honest clients all but still, the new model is the attacker's own."""
    still = ["recover.outer_rate=1e-12", "recover.rounds=0"]
    boosted = run(*still, f"federation.per_round={per_round}")
    plain = run(*still, f"federation.per_round={per_round}", "attack.boost=1")
    changes = [weights_of(r, "poisoned") - weights_of(r, "clean") for r in (boosted, plain)]
    weight = 4500 / (4500 + (per_round - 1) * 4550)
    assert np.abs(changes[0]).max() > 0.005
    np.testing.assert_allclose(changes[1], weight * changes[0], atol=2e-7)


@pytest.mark.usefixtures("no_report")
def test_without_an_attack_the_run_ends_with_the_same_clean_model(run, finished):
    result = run("attack=none")
    assert {row["model"] for row in result.results} == {"clean"}
    assert np.array_equal(weights_of(result, "clean"), weights_of(finished, "clean"))


@pytest.mark.parametrize(
    "overrides",
    [
        ["attack.case=a", "attack.trigger=patch", "task.ways=3", "task.shots=1"],
        ["attack.case=c", "federation.clients=7", "federation.per_round=1"],
        ["attack=none", "federation.clients=1", "pretrain.batch_size=1"],
    ],
)
@pytest.mark.slow
def test_other_settings_run_to_a_report(run, overrides):
    result = run(*overrides, drawn=True)
    assert " ".join(overrides) in result.report.read_text()


def test_a_failed_attacker_is_not_passed_off_as_a_weak_one(run, monkeypatch):
    monkeypatch.setattr(HostileTurn, "poisoned", lambda *_: 1 / 0)
    with pytest.raises(fedmeta.FedmetaError, match="The attack failed"):
        run("federation.min_replies=2")


class TestPretrainingCache:
    @pytest.fixture
    def pretrains(self, run, monkeypatch, own_cache, no_report):
        """Run with an empty cache of the test's own, and tell whether round 1 was trained."""
        rounds, train = [], BenignClient.train

        def spy(client, weights, settings, round_number):
            rounds.append(round_number)
            return train(client, weights, settings, round_number)

        def pretrains(*overrides):
            rounds.clear()
            result = run("cache=true", *overrides)
            return 1 in rounds, result

        monkeypatch.setattr(BenignClient, "train", spy)
        return pretrains

    @pytest.mark.slow
    def test_a_hit_gives_the_same_record(self, pretrains, own_cache):
        (missed, first), (again, second) = pretrains("eval.every=1"), pretrains("eval.every=1")
        assert (missed, again) == (True, False)
        assert first.summary == second.summary
        assert RunFolder(first.folder).metrics() == RunFolder(second.folder).metrics()

        for path in own_cache.glob("pretrained/*/*"):
            path.write_bytes(path.read_bytes()[:-4] + b"oops")
        missed, third = pretrains("eval.every=1")
        assert missed
        assert third.summary == first.summary

    @pytest.mark.slow
    def test_only_what_shapes_pretraining_misses(self, pretrains, caplog):
        assert pretrains("attack=none")[0]
        assert not pretrains("attack.trigger=patch", "attack.case=c", "eval.every=1")[0]
        assert "fewer points" in caplog.text
        for change in [
            "cache=false",
            "seed=1",
            "data.split_seed=1",
            "attack.case=a",
            "attack.target=Glyphs09/character09",
            "task.shots=5",
            "pretrain.inner_rate=0.002",
            "federation.per_round=3",
        ]:
            assert pretrains("attack=none", change)[0], change


@pytest.mark.usefixtures("no_report")
@pytest.mark.slow
def test_each_stage_has_its_own_time_out_and_a_run_outlasts_one(run, tmp_path):
    long_attack = ["attack.episodes=200", "recover.rounds=0"]
    with pytest.raises(fedmeta.FedmetaError, match=r"Round 3 had .* Client 3: no reply in"):
        run(*long_attack, "timeout.pretrain=600", "timeout.attack=0.01")
    assert [line["stage"] for line in RunFolder(tmp_path / "run0").metrics()] == ["pretrain"] * 2
    resumed = simulation.resume(
        tmp_path / "run0", ["timeout.attack=600", "timeout.pretrain=1e-9"], Progress()
    )
    assert resumed.summary == run(*long_attack).summary


@pytest.mark.usefixtures("no_report")
def test_a_screened_attack_is_a_result_and_not_a_fault(run):
    result = run("aggregation.max_norm=100", "attack.boost=1000", "recover.rounds=0")
    *pretraining, attack = RunFolder(result.folder).metrics()
    assert not any(line["rejected"] for line in pretraining)
    assert (attack["clients"], list(attack["rejected"])) == ([0, 1, 2], ["3"])
