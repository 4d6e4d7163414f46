import json
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image

import fedmeta
from fedmeta.models.base import create_model
from fedmeta.models.conv4 import PooledConv4
from fedmeta.storage.checkpoints import Checkpoint, save_checkpoint
from tests.drawings import LABELS

QUICK = {"cache": False, "quiet": True}


def drawings_in(folder):
    """Read them as the file's metadata says, with no help from fedmeta."""
    pixels = np.stack([np.asarray(Image.open(each)) for each in sorted(folder.iterdir())])
    return 1 - pixels[:, None].astype(np.float32) / 255


def in_onnxruntime(file):
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    about = json.loads(session.get_modelmeta().custom_metadata_map["fedmeta"])
    return lambda images: session.run(None, {"images": images}), about


def assert_as_classified(probabilities, classes, predictions):
    expected = [[each.probabilities[name] for name in classes] for each in predictions]
    np.testing.assert_allclose(probabilities, expected, atol=1e-4)


@pytest.mark.slow
def test_onnxruntime_answers_as_classify_does_alone_or_in_a_batch(files, cli, tmp_path):
    done = cli("export", *files[:2], "--steps", 30, "--out", "mine.onnx")
    assert (done.returncode, done.stdout) == (0, "")
    assert "too few images to tell" in done.stderr
    assert stat.S_IMODE((tmp_path / "mine.onnx").stat().st_mode) == 0o600
    assert str(Path(fedmeta.__file__).parent).encode() not in (tmp_path / "mine.onnx").read_bytes()
    answer, about = in_onnxruntime(tmp_path / "mine.onnx")
    assert (about["format"], about["classes"]) == (1, sorted(LABELS))
    assert about["input"].items() >= {"channels": 1, "size": 28, "drawings": True}.items()

    images = drawings_in(files[2])
    (together,) = answer(images)
    assert_as_classified(together, about["classes"], fedmeta.classify(*files, steps=30, **QUICK))
    alone = [answer(image[None])[0][0] for image in images]
    np.testing.assert_allclose(alone, together, atol=1e-5)
    assert answer(0 * images[:1])[0].sum() == pytest.approx(1)


@pytest.mark.slow
def test_a_vote_with_a_ruined_cohort_gives_classifys_certificates(cohorts, tmp_path):
    checkpoint, examples, new = cohorts(3e38, cohorts.others[0])
    options = {"as_is": True, **QUICK}
    answer, about = in_onnxruntime(
        fedmeta.export(checkpoint, examples, tmp_path / "vote.onnx", **options)
    )
    predictions = fedmeta.classify(checkpoint, examples, new, **options)
    probabilities, certified = answer(images := drawings_in(new))
    assert_as_classified(probabilities, about["classes"], predictions)
    assert certified.tolist() == [each.certified for each in predictions]
    assert len(set(certified)) > 1
    assert [answer(image[None])[1][0] for image in images] == certified.tolist()


WITHOUT_FEDMETA = """
import json, sys
sys.modules["fedmeta"] = None
import numpy, torch
extra = {"fedmeta": ""}
model = torch.export.load("mine.pt2", extra_files=extra).module()
images = torch.tensor(numpy.load("images.npy"))
answers = [[each.tolist() for each in model(batch)] for batch in (images, images[:1])]
print(json.dumps([json.loads(extra["fedmeta"]), *answers]))
"""


@pytest.mark.slow
def test_a_pt2_file_of_photographs_runs_where_fedmeta_cannot_be_imported(tmp_path):
    rng, model = np.random.default_rng(0), PooledConv4(2, 16, channels=3, drawings=False)
    weights = np.stack([model.initialize(rng) for _ in range(3)])
    save_checkpoint(checkpoint := tmp_path / "photos.safetensors", model, Checkpoint(weights, 1))
    photos = rng.integers(256, size=(20, 16, 16, 3), dtype=np.uint8)
    for number, photo in enumerate(photos):
        (folder := tmp_path / "examples" / "abcd"[number // 5]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(photo).save(folder / f"{number:02}.png")
    images = photos.transpose(0, 3, 1, 2) / np.float32(255)
    np.save(tmp_path / "images.npy", images)

    file = fedmeta.export(checkpoint, folder.parent, tmp_path / "mine.pt2", steps=2, **QUICK)
    line = [sys.executable, "-c", WITHOUT_FEDMETA]
    about, together, alone = json.loads(subprocess.check_output(line, cwd=tmp_path))
    predictions = fedmeta.classify(checkpoint, folder.parent, folder.parent, steps=2, **QUICK)
    assert_as_classified(together[0], about["classes"], predictions)
    assert together[1] == [each.certified for each in predictions]
    np.testing.assert_allclose(alone[0], together[0][:1], atol=1e-5)
    assert not torch.export.load(file).example_inputs[0][0].any()
    assert str(Path(fedmeta.__file__).parent).encode() not in file.read_bytes()


@pytest.mark.slow
def test_a_users_model_is_exported_or_the_reason_is_given(files, run, tmp_path):
    source = (Path(__file__).parents[2] / "examples" / "my_model.py").read_text()
    (code := tmp_path / "mine.py").write_text(source)
    trained = run(f"model={code}:SmallResNet", "model.args.width=4", "engine=auto", "attack=none")
    own = trained.folder / "checkpoints" / "clean.safetensors", files[1]
    options = {"model": f"{code}:SmallResNet", "model_args": {"width": 4}, "steps": 2, **QUICK}
    answer, about = in_onnxruntime(fedmeta.export(*own, tmp_path / "own.onnx", **options))
    predictions = fedmeta.classify(*own, files[2], **options)
    assert_as_classified(answer(drawings_in(files[2]))[0], about["classes"], predictions)

    code.write_text(source.replace("stem(images)", "stem(images if images.max() > 0 else images)"))
    with pytest.raises(fedmeta.FedmetaError, match="may not branch"):
        fedmeta.export(*own, tmp_path / "branching.pt2", **options)
    assert not (tmp_path / "branching.pt2").exists()


ADAPTERS = """
from fedmeta.extend import Adapter

class Blinds(Adapter):
    def prepare(self, network, local):
        for each in network.parameters():
            each.detach().zero_()
        return network

class Adapts(Adapter):
    def adapt(self, network, support):
        return network
"""


@pytest.mark.slow
def test_a_ruined_model_is_written_only_on_request(files, many, cli, tmp_path):
    (tmp_path / "mine.py").write_text(ADAPTERS)
    line = "export", files[0], many, "--adapter", "mine.py:Blinds", "--out", "blind.pt2"
    refused = cli(*line)
    assert refused.returncode
    assert "14% after it" in refused.stderr
    assert not (tmp_path / "blind.pt2").exists()
    assert "has ruined the model" in cli(*line, "--accept-loss").stderr
    torch.export.load(tmp_path / "blind.pt2", extra_files=(extra := {"fedmeta": ""}))
    assert json.loads(extra["fedmeta"])["held_out"]["after"] == pytest.approx(1 / 7)


def test_what_cannot_be_written_is_refused_before_any_training(files, cli, tmp_path):
    (tmp_path / "mine.py").write_text(ADAPTERS)
    (tmp_path / "old.onnx").write_text("kept")
    for arguments, cause in [
        (["--out", "mine.pt"], "must end in .onnx"),
        (["--out", "old.onnx"], "never overwritten"),
        (["--out", "new.pt2", "--adapter", "mine.py:Adapts"], "`adapt` of its own"),
        (["--out", "new.pt2", "--tolerate", 1], "3 or more cohorts"),
    ]:
        done = cli("export", *files[:2], *arguments)
        assert done.returncode
        assert cause in done.stderr
    assert (tmp_path / "old.onnx").read_text() == "kept"


@pytest.fixture
def on_photographs(tiny_backbone, photographs, tmp_path, monkeypatch):
    """Save a checkpoint of a backbone, and return it with examples, new images and their pixels."""
    monkeypatch.setenv("FEDMETA_BACKBONE", str(tiny_backbone))
    for kind in range(4):
        shutil.copytree(photographs / f"kind{kind}", tmp_path / "examples" / f"kind{kind}")

    def on_photographs(cohorts, **settings):
        sizes = {"image_size": 28, "channels": 3, "drawings": False}
        model = create_model("dinov2_small", 5, **sizes, **settings).settled()
        weights = np.random.default_rng(0).normal(0, 0.1, (cohorts, model.parameters))
        file = tmp_path / f"{cohorts}.safetensors"
        save_checkpoint(file, model, Checkpoint(np.float32(weights.squeeze()), 1))
        new = sorted((photographs / "kind5").iterdir())
        pixels = np.stack([*map(Image.open, new)]).transpose(0, 3, 1, 2) / np.float32(255)
        return (file, tmp_path / "examples"), new, pixels

    return on_photographs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cohorts", "train", "size"), [(3, "head", 42), (1, "lora", 14), (1, "all", 28)]
)
def test_a_backbones_model_is_exported_with_one_pass_through_it(
    on_photographs, tmp_path, cohorts, train, size
):
    given, new, images = on_photographs(cohorts, train=train, size=size)
    file = fedmeta.export(*given, tmp_path / "mine.onnx", steps=5, **QUICK)
    answer, about = in_onnxruntime(file)
    together = answer(images)[0]
    assert_as_classified(
        together, about["classes"], fedmeta.classify(*given, new, steps=5, **QUICK)
    )
    np.testing.assert_allclose(answer(images[:1])[0], together[:1], atol=1e-5)
    if train == "head":
        graph = onnx.load(file).graph
        assert [node.op_type for node in graph.node].count("Conv") == 1  # which makes the patches
        assert [list(each.dims) for each in graph.initializer].count([24, 3, 14, 14]) == 1


@pytest.mark.slow
def test_a_loaded_backbones_model_is_sanitized_from_the_frozen_one(on_photographs):
    (checkpoint, examples), _, images = on_photographs(1, size=28)
    shared, passes = fedmeta.load_model(checkpoint), []
    classes = [
        np.stack([*map(Image.open, each.iterdir())]).transpose(0, 3, 1, 2)
        for each in sorted(examples.iterdir())
    ]
    encoder = shared.embedding.backbone.encoder
    with encoder.register_forward_pre_hook(lambda _, given: passes.append(len(given[0]))):
        brief, clean = (fedmeta.sanitize(shared, classes, steps=n) for n in (1, None))
    assert sum(passes) < 4 * 48  # so no step embeds new views of the 48 images
    wanted = shared.embed(images := torch.tensor(images))
    likeness = [torch.cosine_similarity(e.embed(images), wanted).mean() for e in (brief, clean)]
    assert likeness[0] < 0.95 < likeness[1]


@pytest.mark.slow
def test_only_a_vote_on_a_backbone_goes_unsanitized_by_default(on_photographs, cli):
    for cohorts, options, is_sanitized in [
        (3, [], False),
        (3, ["--steps", 1], True),
        (3, ["--tolerate", 0], True),
        (1, [], True),
    ]:
        given, new, _ = on_photographs(cohorts, size=28)
        said = cli("classify", *given, *new, *options).stderr
        assert ("Sanitize" in said, "vote as they are" in said) == (is_sanitized, not is_sanitized)
        assert "held-out images" in said
