"""`model=dinov2_small` and `resnet18`, on small random backbones and on the published ones."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import try_to_load_from_cache
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import fedmeta
from fedmeta.config.compose import compose_run
from fedmeta.core.errors import ConfigError, FedmetaError, Refusal
from fedmeta.core.progress import Progress
from fedmeta.data.augmentation import augmentation_for
from fedmeta.deployment.kits import ClientSettings, limits_of
from fedmeta.deployment.runs import compose_submission, server_parts
from fedmeta.federation.messages import evaluate_request, read_evaluate_request
from fedmeta.learning.building import network_of
from fedmeta.models.backbones import Timm
from fedmeta.models.base import create_model
from fedmeta.storage import checkpoints

ROOT = Path(__file__).parents[2]
DINOV2 = "facebook/dinov2-small"
WEIGHTS = "model.safetensors"
ALONE = "eval.adapters=[local_only,class_means]"
MEAN, DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


def some_images(side):
    return torch.rand(3, 3, side, side, generator=torch.Generator().manual_seed(0))


def created(name, side, **settings):
    return create_model(name, 5, image_size=side, channels=3, **settings).settled()


def frozen(name, side, **settings):
    model = created(name, side, **settings)
    return network_of(model, model.start(np.random.default_rng(0))).eval()


def downloaded(repository):
    if not isinstance(path := try_to_load_from_cache(repository, "model.safetensors"), str):
        pytest.skip(f"{repository} has not been downloaded")
    return Path(path).parent


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "vit_tiny_patch16_224"])
def test_a_timm_model_is_named_on_the_command_line_or_in_a_file(name, tmp_path):
    (tmp_path / "mine.yaml").write_text(f"defaults: [backbone]\nmodel: timm:{name}\n")
    for arguments in ([f"model=timm:{name}"], [f"experiment={tmp_path / 'mine.yaml'}"]):
        model = compose_run(arguments).config.model
        assert (model.name, model.variant, model._target_) == ("timm", name, None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model.train=lora"], "model.train is for a backbone"),
        (["model=resnet18", "model.train=some"], "Choose from: head, lora, all"),
        (["model=timm:../other/model"], "model.variant=../other/model must match"),
        (["model=dino"], "timm:NAME"),
    ],
)
def test_bad_settings_are_refused(arguments, message):
    with pytest.raises(ConfigError, match=message):
        compose_run(arguments)


def test_a_folder_of_pickled_weights_is_refused(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "pytorch_model.bin").write_bytes(b"")
    with pytest.raises(ConfigError, match=r"lacks model\.safetensors.*Pickled weights are not"):
        created("dinov2_small", 28, folder=str(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("train", ["head", "lora", "all"])
def test_dinov2_starts_as_transformers_has_it(tiny_backbone, train):
    from transformers import AutoModel

    images = some_images(28)
    expected = AutoModel.from_pretrained(tiny_backbone)((images - MEAN) / DEVIATION).pooler_output
    network = frozen("dinov2_small", 28, size=28, folder=str(tiny_backbone), train=train)
    torch.testing.assert_close(network.embed(images), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.slow
def test_the_published_dinov2_takes_its_own_size_and_normalisation():
    from transformers import AutoModel

    images, published = some_images(224), AutoModel.from_pretrained(downloaded(DINOV2))
    expected = published((images - MEAN) / DEVIATION).pooler_output
    network = frozen("dinov2_small", 224)
    torch.testing.assert_close(network.embed(images), expected, atol=1e-3, rtol=1e-3)
    assert sum(each.numel() for each in network.embedding.parameters()) == 384**2


@pytest.mark.slow
def test_the_published_resnet18_is_the_examples():
    example = runpy.run_path(str(ROOT / "examples" / "resnet.py"))["ResNet18"](64)
    example.load_state_dict(load_file(downloaded("timm/resnet18.a1_in1k") / WEIGHTS), strict=False)
    images = some_images(64)
    found = frozen("resnet18", 64, size=64).embed(images)
    torch.testing.assert_close(found, example(images), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_a_damaged_or_partial_backbone_is_refused(tiny_backbone, tmp_path):
    folder = shutil.copytree(tiny_backbone, tmp_path / "copy")
    tensors = load_file(folder / WEIGHTS)
    del tensors["layernorm.weight"]
    save_file(tensors, folder / WEIGHTS, {"format": "pt"})
    with pytest.raises(ConfigError, match=r"disagree on layernorm\.weight"):
        frozen("dinov2_small", 28, size=28, folder=str(folder))
    with pytest.raises(ConfigError, match=r"Cannot use .* as model=resnet18"):
        frozen("resnet18", 28, folder=str(tiny_backbone))
    (folder / WEIGHTS).write_bytes(b"cut")
    with pytest.raises(ConfigError, match=r"Cannot use .* as model=dinov2_small"):
        frozen("dinov2_small", 28, size=28, folder=str(folder))
    with pytest.raises(ConfigError, match="multiple of DINOv2's patch of 14"):
        frozen("dinov2_small", 28, size=32, folder=str(tiny_backbone))


@pytest.fixture
def trained(on_backbone, tmp_path):
    def trained(*more):
        out = tmp_path / f"run{len(list(tmp_path.glob('run*')))}"
        return fedmeta.run([*on_backbone, *more, f"out={out}"], quiet=True)

    return trained


def row_of(run, adapter, model="clean"):
    return next(e for e in run.results if (e["model"], e["adapter"]) == (model, adapter))


@pytest.mark.slow
@pytest.mark.parametrize("train", ["head", "lora", "all"])
def test_a_run_stores_only_what_it_trains_and_measures_the_frozen_model(trained, train):
    run = trained(f"model.train={train}", "model.depth=0.5", "model.rank=2")
    stored = load_file(run.folder / "checkpoints" / "clean.safetensors")
    network = run.model("clean")
    assert stored.keys() == network.trainable().keys() == network.state_dict().keys()
    changes = [each for name, each in stored.items() if ".changes." in name]
    backbone = list(network.embedding.backbone.encoder.parameters())
    assert len(changes) == {"head": 0, "lora": 2 * 6, "all": len(backbone)}[train]
    assert sum(bool(each.any()) for each in changes) >= len(changes) - 1  # the mask's token
    assert not (run.folder / "initial.safetensors").exists()

    untrained = trained("pretrain.rounds=0", "eval.adapters=[class_means]")
    for model in ("clean", "poisoned"):
        assert row_of(run, "frozen", model)["accuracy"] == pytest.approx(
            row_of(untrained, "class_means")["accuracy"]
        )
    said = f"Accuracy: {100 * row_of(run, 'frozen')['accuracy']:.1f}% frozen, "
    assert said in (run.folder / "report.html").read_text()


@pytest.mark.slow
def test_federating_beats_a_client_alone_which_beats_the_frozen_model(trained):
    longer = ["pretrain.rounds=40", "pretrain.inner_rate=0.01", "eval.episodes=100"]
    run = trained("attack=none", "federation.cohorts=1", "eval.models=[clean]", *longer, ALONE)
    scores = [row_of(run, each)["accuracy"] for each in ("frozen", "local_only", "class_means")]
    assert min(np.diff(scores)) > 0.01, scores


@pytest.mark.slow
def test_neither_workers_nor_cached_features_change_a_bit(trained, command, on_backbone, tmp_path):
    first = trained("workers=2", "cache=false")
    assert command("run", *on_backbone, "seed=1", "out=warm").returncode == 0
    assert command("run", *on_backbone, "workers=1", "out=second").returncode == 0
    second = fedmeta.load(tmp_path / "second")
    assert first.summary["weights_sha256"] == second.summary["weights_sha256"]
    assert first.results == second.results


@pytest.mark.slow
def test_the_backbone_is_pinned_and_no_file_can_choose_its_folder(
    trained, tiny_backbone, save_dinov2, tmp_path, monkeypatch
):
    folder = shutil.copytree(tiny_backbone, tmp_path / "mine")
    run = trained(f"model.weights={folder}")
    path, images = run.folder / "checkpoints" / "clean.safetensors", some_images(28)
    expected = run.model("clean", cohort=1).embed(images)
    assert fedmeta.load_model(path, cohort=1).embed(images).equal(expected)
    assert str(tmp_path).encode() not in path.read_bytes()

    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "another-user"))
    for opened in (
        lambda: fedmeta.load_model(path, cohort=1),
        lambda: fedmeta.load(run.folder).model("clean"),
        lambda: fedmeta.load(run.folder).model("clean", adapter="sanitize"),
    ):
        with pytest.raises(FedmetaError, match="FEDMETA_BACKBONE"):
            opened()
    moved = {"model.weights": str(tiny_backbone)}
    assert fedmeta.load(run.folder, moved).model("clean", cohort=1).embed(images).equal(expected)
    assert fedmeta.evaluate(run.folder, moved, quiet=True).results == run.results
    monkeypatch.setenv("FEDMETA_BACKBONE", str(tiny_backbone))
    assert fedmeta.load_model(path, cohort=1).embed(images).equal(expected)

    with safe_open(path, "numpy") as file:
        about = file.metadata()
    settings = json.loads(about["settings"]) | {"folder": str(folder)}
    tensors = {name: each.numpy() for name, each in load_file(path).items()}
    checkpoints._write(tmp_path / "edited", tensors, about | {"settings": json.dumps(settings)})
    with pytest.raises(FedmetaError, match="does not give the settings of the model"):
        fedmeta.load_model(tmp_path / "edited", cohort=1)

    monkeypatch.setenv("FEDMETA_BACKBONE", str(save_dinov2(1)))
    for opened in (lambda: run.model("clean"), lambda: fedmeta.evaluate(run.folder, quiet=True)):
        with pytest.raises(FedmetaError, match="was trained on a backbone whose"):
            opened()


@pytest.mark.slow
def test_a_client_takes_a_backbone_only_if_its_kit_names_it(tiny_backbone, monkeypatch):
    monkeypatch.setenv("FEDMETA_BACKBONE", str(tiny_backbone))
    model = created("dinov2_small", 28, size=28, train="lora")
    weights = model.start(np.random.default_rng(0))
    request, kit = evaluate_request(model, weights, 1), ClientSettings(1, 0, "host", 1, "")
    with pytest.raises(Refusal, match="model=dinov2_small is outside its limits"):
        read_evaluate_request(request, limits_of(kit), lambda _: None)
    kit.limits["model"] = ["dinov2_small"]
    received, sent, _ = read_evaluate_request(request, limits_of(kit), lambda _: None)
    assert received == model
    assert np.array_equal(sent, weights)


@pytest.mark.slow
def test_a_config_cannot_name_other_weights_than_the_pinned(tiny_backbone, save_dinov2, tmp_path):
    folder, images = shutil.copytree(tiny_backbone, tmp_path / "copy"), some_images(28)
    shutil.copy(save_dinov2(1) / WEIGHTS, folder / "other.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["transformers_weights"] = "other.safetensors"
    (folder / "config.json").write_text(json.dumps(config))
    networks = (frozen("dinov2_small", 28, size=28, folder=str(e)) for e in (folder, tiny_backbone))
    assert torch.equal(*(each.embed(images) for each in networks))


def test_a_timm_model_that_a_file_names_is_not_fetched():
    model = Timm(5, variant="eva_giant", backbone_sha256=64 * "0")
    with pytest.raises(ConfigError, match="run `hf download timm/eva_giant"):
        model.published()


@pytest.mark.slow
def test_a_deployment_asks_for_photographs_of_the_backbones_size(tiny_backbone):
    asked = compose_submission(["experiment=backbone", f"model.weights={tiny_backbone}"], 10)
    model = server_parts(asked, Progress())[2]
    assert (model.image_shape, model.drawings) == ((112, 112, 3), False)


@pytest.mark.slow
def test_the_report_judges_federating_by_the_clean_model(trained):
    longer = ["pretrain.rounds=40", "pretrain.inner_rate=0.01", "eval.episodes=50"]
    ruin = ["attack=sign_flip", "attack.boost=1000", "recover.outer_rate=1", "federation.cohorts=1"]
    run = trained(*longer, *ruin, "eval.adapters=[class_means]")
    untrained, clean = (row_of(run, each)["accuracy"] for each in ("frozen", "class_means"))
    assert row_of(run, "class_means", "poisoned")["accuracy"] < untrained
    page = (run.folder / "report.html").read_text()
    assert f"federating adds {100 * (clean - untrained):.1f} points" in page
    assert "% alone" not in page


@pytest.mark.slow
def test_a_vote_that_came_ruined_is_not_exported(trained, photographs, tmp_path):
    path = trained().folder / "checkpoints" / "clean.safetensors"
    model, shared = checkpoints.load_untrusted(path)
    heads = model.tensors(shared.weights)["embedding.head.offset"]
    heads[...] = np.diag([0, 0] + 22 * [-1])  # which keeps two of the features
    checkpoints.save_checkpoint(ruined := tmp_path / "ruined.safetensors", model, shared)
    with pytest.raises(FedmetaError, match=r"federation has ruined.*with the frozen backbone"):
        fedmeta.export(ruined, photographs, tmp_path / "model.pt2", quiet=True)
    with pytest.raises(ConfigError, match="always starts from its backbone"):
        fedmeta.export(path, photographs, tmp_path / "model.pt2", start="pretrained")
    assert not (tmp_path / "model.pt2").exists()


def test_fixed_views_show_no_image_twice():
    classes = list(np.random.default_rng(0).integers(256, size=(2, 4, 8, 8, 3), dtype=np.uint8))
    images, _ = augmentation_for(classes, np.random.default_rng(0), False, fixed=True).labelled(40)
    assert len(images.unique(dim=0)) == len(images) == 8


@pytest.mark.slow
@pytest.mark.parametrize("train", ["head", "lora", "all"])
def test_a_stored_checkpoint_gives_the_features_that_it_gave_then(train, monkeypatch):
    stored = ROOT / "tests" / "storage" / "checkpoint4"
    monkeypatch.setenv("FEDMETA_BACKBONE", str(stored / "backbone"))
    network = fedmeta.load_model(stored / f"{train}.safetensors")
    found = network.embed(torch.linspace(0, 1, 3 * 64).view(1, 3, 8, 8))[0].tolist()
    expected = json.loads((stored / "features.json").read_text())[train]
    assert found == pytest.approx(expected, abs=1e-3)
