"""`model=timm:NAME`. timm needs a torchvision that matches PyTorch, so CI runs these apart."""

import numpy as np
import pytest
import torch
from huggingface_hub import try_to_load_from_cache

import fedmeta
from fedmeta.learning.building import network_of
from fedmeta.models.base import create_model

timm = pytest.importorskip("timm")
pytestmark = pytest.mark.slow


def embedded(name, images, **settings):
    side = images.shape[2]
    model = create_model(name, 5, image_size=side, channels=3, **settings).settled()
    return network_of(model, model.start(np.random.default_rng(0))).embed(images)


def expected(network, images):
    given = timm.data.resolve_model_data_config(network)
    mean, deviation = (torch.tensor(given[key]).view(3, 1, 1) for key in ("mean", "std"))
    maps = network.eval().forward_features((images - mean) / deviation)
    return network.forward_head(maps, pre_logits=True)


@pytest.mark.parametrize("name", ["timm", "resnet18"])
def test_the_published_resnet18_gives_timms_features(name):
    if not try_to_load_from_cache("timm/resnet18.a1_in1k", "model.safetensors"):
        pytest.skip("timm/resnet18.a1_in1k has not been downloaded")
    images, network = torch.rand(2, 3, 224, 224), timm.create_model("resnet18.a1_in1k", True)
    found = embedded(name, images, **{"variant": "resnet18.a1_in1k"} if name == "timm" else {})
    torch.testing.assert_close(found, expected(network, images), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["test_vit", "test_efficientnet"])
def test_a_folder_brings_its_size_and_normalisation_and_trains(name, on_backbone, tmp_path):
    network, folder = timm.create_model(name), tmp_path / name
    timm.models._hub.save_for_hf(network, folder, safe_serialization=True)
    images = torch.rand(2, *network.pretrained_cfg["input_size"])
    found = embedded("timm", images, folder=str(folder))
    torch.testing.assert_close(found, expected(network, images), atol=1e-4, rtol=1e-4)

    chosen = [f"model=timm:{name}", f"model.weights={folder}", "model.size=32", "model.train=lora"]
    run = fedmeta.run([*on_backbone, *chosen, f"out={tmp_path / 'run'}"], quiet=True)
    opened = fedmeta.load_model(run.folder / "checkpoints" / "clean.safetensors", cohort=0)
    assert all(each.up.any() for each in opened.embedding.changes)
