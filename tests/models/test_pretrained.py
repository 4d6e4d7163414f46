"""Models that load weights in their constructor, or freeze their batch normalisation."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import fedmeta
from fedmeta.adapters.guard import GuardedAdapter
from fedmeta.adapters.local import Local
from fedmeta.adapters.local_only import LocalOnly
from fedmeta.adapters.sanitizer import Sanitizer
from fedmeta.adapters.scratch import Scratch
from fedmeta.core.errors import FedmetaError
from fedmeta.core.plugins import Plugin, PluginConfig
from fedmeta.core.progress import Progress
from fedmeta.core.randomness import stream
from fedmeta.data.episodes import Examples, to_pixels
from fedmeta.experiment.simulation import resume
from fedmeta.learning.building import network_of
from fedmeta.learning.choice import create_engine
from fedmeta.learning.losses import cross_entropy
from fedmeta.learning.optimizers import Adam
from fedmeta.learning.state import Learner
from fedmeta.models.base import create_model

SOURCE = """
import torch
from safetensors.torch import load_file
from torch import nn

class Net(nn.Module):
    def __init__(self, file=None, freeze=None):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(1, 4, 7, 7), nn.BatchNorm2d(4)
        self.top, self.place = nn.Conv2d(4, 4, 1), nn.Parameter(torch.randn(4, 4, 4))
        self.freeze = freeze
        if file:
            self.load_state_dict(load_file(file))
        if freeze in ("eval", "backbone"):
            self.norm.eval()
        if freeze in ("affine", "backbone"):
            self.norm.requires_grad_(False)
        if freeze == "backbone":
            self.conv.requires_grad_(False)
        if freeze == "momentum":
            self.norm.momentum = 0

    def train(self, mode=True):
        super().train(mode)
        if self.freeze == "train":
            self.norm.eval()
        return self

    def forward(self, images):
        if self.freeze == "forward":
            self.norm.eval()
        return self.top(self.norm(self.conv(images)).relu()) + self.place
"""
IMAGES = np.random.default_rng(0).random((12, 28, 28), np.float32)
CLASSES = list(to_pixels(IMAGES).reshape(3, 4, 28, 28))


def plain_net(**arguments):
    exec(SOURCE, names := {})
    return names["Net"](**arguments)


@pytest.fixture
def pretrain(tmp_path):
    """Write weights in which every tensor is unlike a new layer's."""
    (tmp_path / "net.py").write_text(SOURCE)

    def pretrain(seed=0, name="weights.safetensors"):
        generator, state = torch.Generator().manual_seed(seed), plain_net().state_dict()
        for each in filter(torch.is_floating_point, state.values()):
            each.uniform_(0.5, 1.5, generator=generator)
        state["conv.weight"] -= 1
        save_file(state, tmp_path / name)
        return str(tmp_path / name)

    return pretrain


@pytest.fixture
def custom(tmp_path):
    def custom(**arguments):
        plugin = Plugin.find("model", PluginConfig("net.py:Net", arguments), tmp_path)
        return create_model("custom", 3, plugin).settled()

    return custom


@pytest.mark.parametrize("way", ["eval", "affine", "momentum", "train", "forward", "backbone"])
def test_frozen_normalisation_keeps_its_statistics(custom, pretrain, way):
    model = custom(file=pretrain(), freeze=way)
    engine, learner = (
        create_engine("reference", model),
        Learner.starting_from(model.start(stream(0))),
    )
    batches = Examples(IMAGES, np.arange(12) % 3).batches(np.arange(12).reshape(2, 6))
    list(engine.fit(learner, batches, cross_entropy, Adam(0.01)))
    plain, images = plain_net(file=pretrain()).eval(), torch.tensor(IMAGES)[:, None]
    trained = {n.removeprefix("embedding."): w for n, w in model.tensors(learner.weights).items()}
    plain.load_state_dict({name: torch.tensor(w) for name, w in trained.items()}, strict=False)
    wanted = plain(images).flatten(1).numpy(force=True)
    np.testing.assert_allclose(engine.embed(learner.weights, IMAGES, 3), wanted, atol=1e-4)
    in_training = network_of(model, learner.weights).train().embed(images)
    np.testing.assert_allclose(in_training.numpy(force=True), wanted, atol=1e-4)


@pytest.mark.parametrize("way", [None, "eval", "backbone"])
def test_controls_and_students_owe_nothing_to_loaded_weights(custom, pretrain, way):
    support = Examples.of_classes(CLASSES)

    def outcomes(model):
        engine, shared = create_engine("reference", model), model.start(stream(0))
        found = []
        for each in map(
            GuardedAdapter.of, [LocalOnly(2, trust=0), Sanitizer(0, trust=1), Scratch(2)]
        ):
            start = (
                each.prepare(shared, Local(engine, CLASSES, stream(1))) if each.prepares else shared
            )
            (predictor,) = each.adapt(engine, each.start(model, start), support, stream(2))
            found.append(predictor.scores(IMAGES) / 25)
        fresh = Local(engine, CLASSES, stream(3)).fresh()
        assert all(each.requires_grad for each in fresh.parameters())
        return [*found, fresh.embed(torch.tensor(IMAGES)).numpy(force=True)]

    first = outcomes(custom(file=pretrain(0), freeze=way))
    # Rolled weights keep the mean and spread, by which a parameter outside any layer is drawn.
    state = load_file(file := pretrain(1))
    save_file(state | {"place": load_file(pretrain(0, "first"))["place"].roll(1)}, file)
    for one, other in zip(first, outcomes(custom(file=file, freeze=way)), strict=True):
        np.testing.assert_allclose(one, other, atol=1e-3)


def test_the_federation_and_a_trusting_student_start_from_them(custom, pretrain):
    model = custom(file=pretrain(), freeze="eval")
    engine, trusting = create_engine("reference", model), Sanitizer(0, trust=1, start="pretrained")
    student = trusting.prepare(engine.fresh(stream(0)), Local(engine, CLASSES, stream(1)))
    for network in (network_of(model, model.start(stream(0))), student):
        state = network.embedding.state_dict()
        torch.testing.assert_close(dict(state), load_file(pretrain()))
    with pytest.raises(FedmetaError, match="needs pretrained weights"):
        trusting.check_model(custom())


@pytest.mark.slow
@pytest.mark.parametrize("changed", ["top.weight", "conv.weight", "norm.running_mean"])
def test_the_cache_notices_a_file_that_the_constructor_reads(
    run, pretrain, own_cache, tmp_path, changed
):
    settings = [f"model={tmp_path / 'net.py'}:Net", f"model.args.file={(file := pretrain())}"]
    settings += ["model.args.freeze=backbone", "engine=auto", "recover.rounds=0"]
    first = run(*settings, "cache=true")
    images = torch.tensor(IMAGES)
    before = fedmeta.load(first.folder).model("clean").embed(images)
    save_file((state := load_file(file)) | {changed: state[changed].flip(0)}, file)
    second = run(*settings, "cache=true")
    assert first.weights_sha256 != second.weights_sha256 == run(*settings).weights_sha256
    assert torch.equal(fedmeta.load(first.folder).model("clean").embed(images), before)
    assert fedmeta.evaluate(first.folder, quiet=True).results == first.results
    if changed != "top.weight":  # a checkpoint alone has only the trainable ones
        with pytest.raises(FedmetaError, match="other frozen weights"):
            run(*settings, f"init={first.folder / 'checkpoints' / 'clean.safetensors'}")


@pytest.mark.slow
def test_a_state_dict_starts_a_run_that_outlives_the_file(run, pretrain, tmp_path):
    settings = [f"model={tmp_path / 'net.py'}:Net", "model.args.freeze=backbone", "engine=auto"]
    settings += [f"init={(file := pretrain())}", "pretrain.rounds=0"]
    result = fedmeta.load(run(*settings, "eval.adapters=[finetune,sanitize]", drawn=True).folder)
    wanted = plain_net(file=file).eval()(torch.tensor(IMAGES)[:, None]).flatten(1)
    (tmp_path / "weights.safetensors").unlink()
    torch.testing.assert_close(result.model("clean").embed(torch.tensor(IMAGES)), wanted)
    assert result.curves()["round"].tolist() == [0, 1, 2]
    assert fedmeta.evaluate(result.folder, quiet=True).results == result.results
    (result.folder / "summary.json").unlink()
    assert resume(result.folder, [], Progress()).results == result.results

    # Its checkpoints carry the frozen tensors, which the model's code does not make.
    checkpoint = result.folder / "checkpoints" / "clean.safetensors"
    again = fedmeta.load(run(*settings, f"init={checkpoint}", "attack=none").folder)
    torch.testing.assert_close(again.model("clean").embed(torch.tensor(IMAGES)), wanted)
    student = result.model("poisoned", adapter="sanitize")
    assert isinstance(student.embedding.norm, nn.BatchNorm2d)
    assert student.embedding.norm.running_mean is None


@pytest.mark.slow
def test_a_defences_noise_never_reaches_frozen_tensors(run, pretrain, tmp_path, no_report):
    file = pretrain()
    model = [f"model={tmp_path / 'net.py'}:Net", f"model.args.file={file}", "engine=auto"]
    result = run(*model, "model.args.freeze=backbone", "defense=clip_noise", "attack=sign_flip")
    found = fedmeta.load(result.folder).model("recovered").embedding.state_dict()
    moved = [name for name, each in load_file(file).items() if not each.equal(found[name])]
    assert sorted(moved) == ["place", "top.bias", "top.weight"]
