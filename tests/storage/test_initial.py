import textwrap

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import fedmeta
from fedmeta.config.sweeps import compose_sweep
from fedmeta.core.errors import FedmetaError
from fedmeta.core.progress import Progress
from fedmeta.core.randomness import stream
from fedmeta.learning.building import network_of
from fedmeta.models.conv4 import Conv4, PooledConv4
from fedmeta.models.module import HandedModel
from fedmeta.storage.checkpoints import Checkpoint, save_checkpoint
from fedmeta.storage.initial import with_initial


@pytest.fixture
def state(weights):
    return dict(network_of(Conv4(5), weights).state_dict())


@pytest.fixture
def start(tmp_path):
    def start(tensors, model=None):
        save_file(tensors, tmp_path / "start.safetensors")
        loaded = with_initial(model or Conv4(5), tmp_path / "start.safetensors", Progress())
        return loaded.start(stream(1))

    return start


@pytest.mark.parametrize("prefix", ["embedding.", "", "module.", "model.encoder."])
def test_an_embedding_is_found_under_any_prefix(start, state, weights, prefix):
    found = start({name.replace("embedding.", prefix): each for name, each in state.items()})
    assert np.array_equal(found, weights)


def test_half_precision_is_read_and_a_head_of_another_size_is_new(start, state, weights, caplog):
    model = Conv4(3)
    found = model.tensors(start({n: each.bfloat16() for n, each in state.items()}, model))
    name = "embedding.1.conv.weight"
    np.testing.assert_allclose(found[name], state[name], rtol=2**-8)
    assert np.array_equal(
        found["head.weight"], model.tensors(model.initialize(stream(1)))["head.weight"]
    )
    assert "no place for these tensors" in caplog.text


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"embedding.3.norm.bias": None}, "lacks 1 of the model's 12 tensors: 3.norm.bias"),
        (
            {"embedding.3.norm.bias": torch.zeros(3)},
            r"of shape \(3,\), and the model needs \(64,\)",
        ),
        ({"embedding.3.norm.bias": torch.full((64,), torch.inf)}, "not finite"),
    ],
)
def test_a_state_dict_that_does_not_fit_is_refused(start, state, change, cause):
    with pytest.raises(FedmetaError, match=cause):
        start({name: each for name, each in (state | change).items() if each is not None})


def encoder(seed):
    module = nn.Sequential(nn.Conv2d(1, 4, 7, 7), nn.BatchNorm2d(4))
    generator = torch.Generator().manual_seed(seed)
    for each in filter(torch.is_floating_point, module.state_dict().values()):
        each.uniform_(0.5, 1.5, generator=generator)
    return module


@pytest.mark.parametrize("wrapper", ["", "module."])
def test_one_of_two_encoders_must_be_chosen(tmp_path, caplog, wrapper):
    both = nn.ModuleDict({"encoder_q": encoder(1), "encoder_k": encoder(2)})
    state = both.state_dict(prefix=wrapper)
    del state[f"{wrapper}encoder_k.1.num_batches_tracked"]  # which does not settle it
    save_file(state, file := tmp_path / "two.safetensors")
    model = HandedModel(2, module=encoder(0).eval()).settled()
    with pytest.raises(FedmetaError, match=f"{wrapper}encoder_k.* init={file}:{wrapper}encoder_"):
        with_initial(model, file, Progress())
    for name, wanted in both.items():
        given = with_initial(model, tmp_path / f"{file.name}:{wrapper}{name}", Progress()).given
        assert np.array_equal(given["embedding.0.weight"], wanted[0].weight.detach())
        assert np.array_equal(given["embedding.1.running_var"], wanted[1].running_var)
    assert not caplog.text
    with pytest.raises(FedmetaError, match=r"starts with teacher\. They start with"):
        with_initial(model, tmp_path / f"{file.name}:teacher", Progress())
    jobs = compose_sweep([f"init={file}:a,{file}:b"])
    assert [job.config.init for job in jobs] == [f"{file}:a", f"{file}:b"]


@pytest.mark.parametrize("is_frozen", [True, False])
def test_only_the_models_own_statistics_can_be_ignored(tmp_path, caplog, is_frozen):
    whole = nn.ModuleDict({"encoder": encoder(1), "projector": nn.BatchNorm1d(4, affine=False)})
    save_file(whole.state_dict(), file := tmp_path / "whole.safetensors")
    new = nn.Sequential(nn.Conv2d(1, 4, 7, 7), nn.BatchNorm2d(4)).train(not is_frozen)
    with_initial(HandedModel(2, module=new).settled(), file, Progress())
    assert ("is not frozen" in caplog.text) != is_frozen
    assert "projector.running_mean" in caplog.text


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("key", [None, "state_dict", "model"])
def test_the_lines_in_the_message_convert_a_pytorch_file(tmp_path, state, weights, key, is_zip):
    saved, file = {key: state, "epoch": 3} if key else state, tmp_path / "it's.bin"
    torch.save(saved, file, _use_new_zipfile_serialization=is_zip)
    with pytest.raises(FedmetaError, match="is a PyTorch file") as refusal:
        with_initial(Conv4(5), file, Progress())
    sentence, _, lines = str(refusal.value).partition(":\n")
    exec(textwrap.dedent(lines), {})
    converted = with_initial(Conv4(5), tmp_path / sentence.rpartition("init=")[2], Progress())
    assert np.array_equal(converted.start(stream(1)), weights)


def test_other_files_are_refused(tmp_path, weights):
    (tmp_path / "model.pt").write_text("version 1")
    save_checkpoint(tmp_path / "strided", Conv4(5), Checkpoint(weights, 1))
    causes = {"model.pt": "is damaged", "strided": "holds model=conv4,", "": "is a folder"}
    for name, cause in (causes | {"absent": "is missing"}).items():
        with pytest.raises(FedmetaError, match=cause):
            with_initial(PooledConv4(5), tmp_path / name, Progress())


@pytest.mark.slow
def test_a_run_goes_on_from_a_checkpoint(run, finished, own_cache):
    def started_from(stage, *more):
        file = finished.folder / "checkpoints" / f"{stage}.safetensors"
        return run(f"init={file}", "attack=none", "cache=true", *more)

    assert started_from("recovered", "pretrain.rounds=0").weights_sha256 == finished.weights_sha256
    trained = [started_from("clean"), started_from("recovered"), run("attack=none", "cache=true")]
    assert len({each.weights_sha256 for each in trained}) == 3


@pytest.mark.slow
def test_an_attack_on_the_starting_weights_is_compared(smoke, finished, tmp_path):
    start = f"init={finished.folder / 'checkpoints' / 'clean.safetensors'}"
    settings = [*smoke, start, "pretrain.rounds=0", "eval.adapters=[finetune]", f"out={tmp_path}"]
    (row,) = fedmeta.run(settings, multirun=True, quiet=True).rows
    assert row["planted"] is not None
    assert fedmeta.load(row["folder"]).results[0] == finished.results[0]
