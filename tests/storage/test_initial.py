import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import fedmeta
from fedmeta.core.errors import FedmetaError
from fedmeta.core.progress import Progress
from fedmeta.core.randomness import stream
from fedmeta.learning.building import network_of
from fedmeta.models.conv4 import Conv4, PooledConv4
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


def test_other_files_are_refused(tmp_path, state, weights):
    torch.save(state, tmp_path / "model.pt")
    save_checkpoint(tmp_path / "strided", Conv4(5), Checkpoint(weights, 1))
    causes = {"model.pt": "unpickles nothing", "strided": "holds model=conv4,", "": "is a folder"}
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
