import re
import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import fedmeta
from fedmeta.config.compose import compose_run
from fedmeta.config.sweeps import compose_sweep
from fedmeta.core.errors import FedmetaError, RunError
from fedmeta.core.plugins import Plugin, PluginConfig
from fedmeta.core.progress import Progress
from fedmeta.experiment import simulation
from fedmeta.experiment.recorder import Recorder
from fedmeta.experiment.setup import Experiment
from fedmeta.experiment.strategy import sampled_root
from fedmeta.extend import Defense
from fedmeta.storage.checkpoints import load_untrusted, save_checkpoint
from fedmeta.storage.folder import RunFolder

pytestmark = pytest.mark.usefixtures("no_report")

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "extending.md").read_text()
SHORT = ["pretrain.rounds=1", "pretrain.episodes=1", "attack.episodes=2", "engine=auto"]
SHORT += ["eval.models=[poisoned]", "recover.rounds=0"]
MINE = """
import numpy as np
from fedmeta.extend import Attack, Decision, Defense
from beside import FIRST

class Momentum(Defense):
    def __init__(self, beta=0.5):
        self.beta = beta

    def check(self, clients):
        if clients < 3:
            raise ValueError("it needs 3")

    def aggregate(self, updates):
        noise = updates.rng.normal(0, 1e-4, len(updates.weights))
        change = updates.changes[1:].mean(0) + updates.server_update() + noise
        updates.memory["speed"] = self.beta * updates.memory.get("speed", 0) + change
        return Decision(updates.memory["speed"], rejected=[FIRST])

class Short(Defense, Attack):
    def aggregate(self, updates):
        return Decision(np.zeros(3))

    def update(self, turn):
        return np.zeros(3)

class Meddling(Defense):
    def aggregate(self, updates):
        updates.weights[0] = 0
"""


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    """A user's own folder, outside the checkout."""
    folder = shutil.copytree(ROOT / "examples", tmp_path / "my wörk")
    (folder / "mine.py").write_text(MINE)
    (folder / "beside.py").write_text("FIRST = 0")
    monkeypatch.chdir(folder)
    return folder


@pytest.mark.parametrize("kind", ["data", "model", "algorithm", "attack", "defense"])
@pytest.mark.slow
def test_each_example_is_in_the_manual_and_runs_as_it_says(run, kind):
    assert Path(f"my_{kind}.py").read_text() in PAGE
    settings = re.search(rf"^fedmeta run ({kind}=my_.*)", PAGE, re.M)[1].split()
    result = run(*SHORT, *settings)
    assert RunFolder(result.folder).manifest().config[kind]["name"] == "custom"
    assert result.weights_sha256 != run(*SHORT).weights_sha256


@pytest.mark.slow
def test_the_manuals_adapter_centres_features_on_the_clients_own(run):
    code = re.search(r"(?s)```python\n(class Centred.*?)```", PAGE)[1]
    imports = "import fedmeta.extend, torch\nfrom torch.nn import functional\n"
    Path("centred.py").write_text(imports + code)
    result = fedmeta.load(run(*SHORT, "eval.adapters=[centred.py:Centred]").folder)
    assert [row["adapter"] for row in result.results] == ["Centred"]
    features = result.model("poisoned").embed(torch.cat(result.client(0).classes))
    centre = result.model("poisoned", adapter="Centred", client=0).centre
    assert torch.allclose(centre, features.mean(0), atol=1e-5)


@pytest.mark.slow
def test_the_resnet_example_keeps_its_frozen_layers_from_attack_to_sanitizer(tmp_path):
    """Random weights with ImageNet's tensor names stand in for the download."""
    torch.manual_seed(0)
    state = runpy.run_path("resnet.py")["ResNet18"]().state_dict()
    state["layer4.1.bn2.running_mean"] -= 0.01  # more could switch every feature off
    save_file(state | {"fc.weight": torch.zeros(1000, 512)}, "model.safetensors")
    small = "data=my_data.py:Stripes data.partition=even federation.clients=4 model.args.size=32"
    small += " pretrain.rounds=0 attack.episodes=1 attack.inner_steps=1 eval.sanitize.steps=2"
    small += " eval.episodes=1 eval.curve_episodes=1 eval.clients=1 init=model.safetensors"
    result = fedmeta.run(["experiment=resnet.yaml", *small.split(), f"out={tmp_path / 'run'}"])
    for adapter in ({}, {"adapter": "sanitize", "client": 0}):
        found = result.model("poisoned", **adapter).embedding.state_dict()
        for frozen in ("layer2.0.conv1.weight", "layer4.1.bn2.running_mean"):
            assert torch.equal(found[frozen], state[frozen])
        moved = (found["layer4.0.conv1.weight"] - state["layer4.0.conv1.weight"]).abs().max()
        assert 0 < moved < 0.1


@pytest.mark.parametrize(
    ("name", "engine", "adapter"),
    [
        ("fomaml", "cpu", "sgd"),
        ("maml", "reference", "sgd"),
        ("prototypical", "cpu", "prototypes"),
        ("matching", "cpu", "attention"),
        ("supervised", "cpu", "fixed_head"),
    ],
)
@pytest.mark.slow
def test_each_algorithm_is_measured_its_own_way_on_any_number_of_workers(
    run, name, engine, adapter
):
    one, two = (run(*SHORT, f"algorithm={name}", f"workers={n}") for n in (1, 2))
    assert one.summary == two.summary
    assert one.summary["engine"] == engine
    assert [row["adapter"] for row in one.results] == [adapter, "finetune"]


def test_hydras_spellings_mean_the_same():
    spellings = [
        ["defense=mine.py:Momentum", "defense.args.beta=0.1"],
        ["defense._target_=mine.py:Momentum", "+defense.beta=0.1"],
        ["defense=mine.py:Momentum", "defense.args={beta:0.1}"],
        ["defence=custom", "+defence._target_=mine.py:Momentum", "++defense.args.beta=0.1"],
    ]
    first, *others = (compose_run(each).config for each in spellings)
    assert others == [first] * 3
    assert (first.defense.name, first.defense.args) == ("custom", {"beta": 0.1})
    named = compose_run(["data=mine.py:Mine", "+data.folder=~/mes données (2)"]).config
    assert named.data.args == {"folder": "~/mes données (2)"}


def test_each_file_imports_its_own_neighbours_as_they_were_hashed(elsewhere):
    def first(folder):
        found = Plugin.find("defense", PluginConfig("mine.py:Momentum"), folder).build(Defense)
        return found.aggregate.__globals__["FIRST"]

    other = shutil.copytree(elsewhere, elsewhere / "other")
    (other / "beside.py").write_text("FIRST = 1")
    assert (first(elsewhere), first(other)) == (0, 1)
    (other / "beside.py").write_text("FIRST = 2")
    assert first(other) == 2


@pytest.mark.slow
@pytest.mark.usefixtures("own_cache")
def test_a_loss_that_draws_is_repeatable_and_a_mended_one_spoils_no_cache(run):
    file, settings = Path("my_algorithm.py"), [*SHORT, "algorithm=my_algorithm.py:Ridge"]
    settings += ["attack=none", "eval.models=null", "pretrain.rounds=2", "pretrain.episodes=2"]
    noisy = file.read_text().replace("10 * asked", "(9 + torch.rand(())) * asked")
    file.write_text(noisy.replace("50.0", "5.0"))
    stopped = run(*settings, "eval.every=1").folder
    (stopped / "summary.json").unlink()
    clean = stopped / "checkpoints" / "clean.safetensors"
    model, last = load_untrusted(clean)
    save_checkpoint(clean, model, replace(last, round_number=1))
    manifest = RunFolder(stopped).manifest()
    RunFolder(stopped).write_manifest(replace(manifest, config=manifest.config | {"cache": True}))

    file.write_text(noisy)
    mixed = simulation.resume(stopped, [], Progress()).weights_sha256
    fresh = run(*settings, "cache=true", "workers=2").weights_sha256
    assert mixed != fresh == run(*settings, "workers=1").weights_sha256


@pytest.mark.slow
def test_the_servers_own_classes_are_distinct_where_clients_share_them(smoke):
    shared = ["data=my_data.py:Stripes", "data.partition=dirichlet", "data.alpha=100"]
    experiment = Experiment.prepare(compose_run([*smoke, *shared]).config, Progress())
    assert len(set(sampled_root(experiment.config, experiment.split).labels)) == 20


def test_own_code_is_swept_beside_ours():
    sweep = compose_sweep(["defense=median,my wörk/mine.py:Momentum", "defense.args.beta=0.1"])
    chosen = [(job.config.defense._target_, job.config.defense.args) for job in sweep]
    assert chosen == [(None, {}), ("my wörk/mine.py:Momentum", {"beta": 0.1})]


@pytest.mark.slow
def test_a_defence_guards_from_the_attack_on_and_resumes_with_its_memory(
    run, tmp_path, monkeypatch, elsewhere, caplog
):
    settings = ["defense=mine.Momentum", "pretrain.episodes=1", "recover.rounds=2"]
    whole, record = run(*settings), Recorder.record
    lines = RunFolder(whole.folder).metrics()
    assert [line.get("screened") for line in lines] == [None, None, [0], [0], [0]]
    assert "left its update out" not in caplog.text

    def stop_in_the_last_round(self, stage, outcome, *rest, **options):
        if outcome.round_number == 5:
            raise KeyboardInterrupt
        record(self, stage, outcome, *rest, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Recorder, "record", stop_in_the_last_round)
        run(*settings, f"out={tmp_path / 'stopped'}")
    monkeypatch.chdir(tmp_path)
    (elsewhere / "beside.py").write_text("FIRST = 0  # edited")
    assert simulation.resume(tmp_path / "stopped", [], Progress()).summary == whole.summary
    assert "mine.py:Momentum has changed" in caplog.text
    assert not list(tmp_path.glob("stopped/checkpoints/defense*"))


@pytest.mark.usefixtures("own_cache")
@pytest.mark.slow
def test_edited_code_is_not_served_from_the_cache(run):
    settings, file = [*SHORT, "model=my_model.py:SmallResNet", "attack=none"], Path("my_model.py")
    settings += ["eval.models=null", "cache=true"]
    before = run(*settings).weights_sha256
    file.write_text(file.read_text().replace("x + self", "x - self"))
    assert run(*settings).weights_sha256 != before


@pytest.mark.slow
def test_a_checkpoint_never_names_code_to_run(run):
    checkpoint = (
        run(*SHORT, "model=my_model.py:SmallResNet").folder / "checkpoints/clean.safetensors"
    )
    with pytest.raises(RunError, match="may not name code"):
        fedmeta.classify(checkpoint, ".", ".", quiet=True)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["defense=mine.py:Momentum", "attack.attackers=2"], "round of 2 updates: it needs 3"),
        (["defense=mine.py:Momentum", "+defense.gamma=1"], "unexpected keyword argument 'gamma'"),
        (["attack=mine.py:Momentum"], "must give a.* Attack"),
        (["defense=mine.py:Momentum", "+defense.norm=3"], "Write defense.args.norm"),
        (["defense=custom"], "needs your code"),
        (["defense=median", "defense._target_=mine.py:Momentum"], "not both"),
        (["defense=median", "defense.args.beta=1"], "takes none"),
        (["defense.beta=1"], "defense.args.beta"),
    ],
)
def test_a_mistake_that_can_be_seen_early_leaves_no_folder(run, tmp_path, settings, cause):
    with pytest.raises(FedmetaError, match=cause):
        run(*settings)
    assert not list(tmp_path.glob("run*"))


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("defense=mine.py:Short", r"must have shape \(112965,\), not \(3,\)"),
        ("attack=mine.py:Short", r"must return shape \(112965,\), not \(3,\)"),
        ("defense=mine.py:Meddling", r"mine.py, line 29: ValueError.*read-only"),
    ],
)
def test_a_mistake_in_a_round_is_named(run, setting, cause):
    with pytest.raises(RunError, match=cause):
        run(*SHORT, setting)


@pytest.mark.slow
def test_the_report_shows_classes_of_unequal_size(smoke):
    Path("uneven.py").write_text(
        "from my_data import Stripes\n"
        "class Uneven(Stripes):\n"
        "    def classes(self):\n"
        "        whole = enumerate(super().classes().items())\n"
        "        return {name: images[: 8 + n % 12] for n, (name, images) in whole}\n"
    )
    reserved = ["attack.target=stripes000", "attack.backdoor=[stripes001,stripes011]"]
    config = compose_run([*smoke, "data=uneven.py:Uneven", *reserved]).config
    shown = Experiment.prepare(config, Progress()).drawings()
    assert shown["triggered"].shape == (2, shown["target"].shape[1], *shown["trigger"].shape[2:])


@pytest.mark.slow
def test_a_defence_can_keep_one_layer_as_it_is(run, elsewhere):
    Path("layers.py").write_text(
        "from fedmeta.extend import Decision, Defense\n"
        "class Spare(Defense):\n"
        "    def aggregate(self, updates):\n"
        "        change = updates.changes.mean(axis=0)\n"
        "        updates.by_layer(change)['embedding.1.conv.weight'][:, 0] = 0\n"
        "        return Decision(change)\n"
    )
    result = fedmeta.load(run("defense=layers.py:Spare", "recover.rounds=0").folder)
    before, after = (result.model(each).embedding[1].conv.weight for each in ("clean", "poisoned"))
    assert (before == after).all(dim=(0, 2, 3)).tolist() == [True] + [False] * 63


@pytest.mark.slow
def test_the_adapters_of_the_manual_train_what_they_are_given(run):
    example = ROOT / "examples" / "my_adapter.py"
    assert example.read_text() in PAGE
    adapters = f"eval.adapters=[sanitize,{example}:Polished,{example}:Tuned,class_means]"
    result = run(
        *SHORT, adapters, "eval.args.Polished.steps=3", "eval.episodes=5", "eval.clients=1"
    )
    accuracy = {row["adapter"]: row["accuracy"] for row in result.results}
    assert accuracy["Polished"] > accuracy["sanitize"] + 0.05
    assert accuracy["Tuned"] > accuracy["class_means"] + 0.05
