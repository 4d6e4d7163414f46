import csv
import io
import pickle
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from torch import nn

import fedmeta
from fedmeta.adapters.prepared import Preparation
from fedmeta.learning.packing import unpacked
from fedmeta.models.conv4 import PooledConv4
from fedmeta.models.module import HandedModel
from fedmeta.storage.checkpoints import Checkpoint, load_untrusted, save_checkpoint, with_given
from tests.drawings import LABELS, save


def classify(*files, **options):
    return fedmeta.classify(*files, **{"steps": 3, "cache": False, "quiet": True} | options)


@pytest.mark.slow
@pytest.mark.usefixtures("own_cache")
def test_the_command_writes_what_python_returns_and_is_mostly_right(files, command, tmp_path):
    done = command("classify", *files, "--steps", 200, "--out", "answers.csv")
    assert (done.returncode, done.stdout) == (0, "")
    written = (tmp_path / "answers.csv").read_bytes()
    rows = list(csv.DictReader(io.StringIO(written.decode("utf-8-sig"))))

    predictions = classify(*files, steps=200)
    assert np.mean([p.label == LABELS[int(p.image.name[0])] for p in predictions]) > 0.7
    assert len(rows) == 35
    for row, prediction in zip(rows, predictions, strict=True):
        assert row["image"] == str(prediction.image)
        assert row["label"] == prediction.label.replace("=", "'=")
        assert float(row["confidence"]) == pytest.approx(prediction.confidence, abs=1e-4)
        assert sum(prediction.probabilities.values()) == pytest.approx(1, abs=1e-5)

    again = command("classify", *files, "--steps", 200)
    assert "Sanitize (cached)" in again.stderr
    assert again.stdout.splitlines() == written.decode("utf-8-sig").splitlines()
    assert "never overwritten" in command("classify", *files, "-o", "answers.csv").stderr
    assert (tmp_path / "answers.csv").read_bytes() == written


def test_a_sanitized_model_is_used_as_it_is(files, cli, tmp_path, monkeypatch):
    made, run = [], Preparation.run
    monkeypatch.setattr(Preparation, "run", lambda *a: made.append(run(*a)) or made[-1])
    sanitized, (model, _) = classify(*files), load_untrusted(files[0])
    save_checkpoint(
        kept := tmp_path / "kept.safetensors",
        model,
        Checkpoint(unpacked(made[0], model).weights, 0),
    )
    assert classify(kept, *files[1:], steps=None, as_is=True) == sanitized
    done = cli("classify", kept, *files[1:], "--as-is")
    assert (len(done.stdout.splitlines()), len(made)) == (36, 1)
    for unused in (["--steps", 3], ["--own", files[1]], ["--adapter", "mine.py:Mine"]):
        assert "used as it is" in cli("classify", kept, *files[1:], "--as-is", *unused).stderr


@pytest.mark.slow
def test_an_answer_does_not_depend_on_the_other_images(files, monkeypatch):
    together = classify(*files)
    (alone,) = classify(*files[:2], [together[20].image])
    assert alone.probabilities == pytest.approx(together[20].probabilities, abs=1e-5)
    monkeypatch.setattr("fedmeta.api.defending._QUERIES_AT_ONCE", 8)
    assert [p.label for p in classify(*files)] == [p.label for p in together]


def test_a_drawing_is_known_at_another_place_and_size(files, split, tmp_path):
    for label, drawings in zip(LABELS, split.meta_test, strict=False):
        save(drawings[0], tmp_path / "one" / label / "0.png")
        save(np.pad(drawings[0], ((0, 12), (12, 0))), tmp_path / "corner" / label / "0.png")
    predictions = classify(files[0], tmp_path / "one", tmp_path / "corner")
    assert [p.label for p in predictions] == [p.image.parent.name for p in predictions]


@pytest.mark.slow
def test_other_data_teaches_the_sanitizer_but_adds_no_label(files, split, tmp_path):
    plain = classify(*files)
    own = shutil.copytree(files[1], tmp_path / "own")
    (own / "six" / "0.png").unlink()
    assert classify(*files, own=own) == plain
    save(split.clients[0].classes[0][0], own / "extra" / "1.png")
    taught = classify(*files, own=own)
    assert taught != plain
    assert set(taught[0].probabilities) == set(LABELS)


@pytest.mark.slow
def test_a_pooled_checkpoint_and_one_example_a_class_will_do(files, tmp_path):
    model, path = PooledConv4(3), tmp_path / "pooled.safetensors"
    save_checkpoint(path, model, Checkpoint(model.initialize(np.random.default_rng(0)), 1))
    for extra in files[1].glob("*/[1-9].png"):
        extra.unlink()
    predictions = classify(path, files[1], files[1], steps=1)
    assert [p.label for p in predictions] == sorted(LABELS)


def test_a_blank_image_is_named_and_a_blank_example_refused(files, caplog):
    save(np.zeros((28, 28), np.uint8), files[2] / "empty.png")
    assert len(classify(*files)) == 36
    assert "empty.png" in caplog.text
    shutil.copy(files[2] / "empty.png", files[1] / "six")
    with pytest.raises(fedmeta.FedmetaError, match=r"empty\.png is blank"):
        classify(*files)


def test_bad_input_is_named(files, tmp_path, engine, weights):
    checkpoint, examples, new = files
    (tmp_path / "model.pt").write_bytes(pickle.dumps({"weights": 1}))
    save_file({"w": weights}, tmp_path / "foreign")
    for name, scale in (("nan", np.nan), ("huge", 3e38)):
        save_checkpoint(tmp_path / name, engine.model, Checkpoint(weights * np.float32(scale), 1))
    shutil.copytree(examples / "six", tmp_path / "lone" / "six")
    for arguments, cause in [
        ((tmp_path / "model.pt", examples, new), "not safetensors"),
        ((tmp_path / "foreign", examples, new), "fedmeta did not write it"),
        ((tmp_path / "nan", examples, new), "not all finite"),
        ((tmp_path / "huge", examples, new), "overflow"),
        ((tmp_path / "absent", examples, new), "missing"),
        ((checkpoint.parents[1], examples, new), "Name a checkpoint file: .*clean.safetensors"),
        ((checkpoint, tmp_path / "lone", new), "only the class six"),
        ((checkpoint, new, examples), "has no label"),
        ((checkpoint, examples, tmp_path / "absent"), "does not exist"),
        ((checkpoint, examples, []), "no images"),
    ]:
        with pytest.raises(fedmeta.FedmetaError, match=cause):
            classify(*arguments)
    with pytest.raises(fedmeta.FedmetaError, match="steps=0"):
        classify(*files, steps=0)


OWN = """
import torch
from fedmeta.extend import Adapter

class Fixed(Adapter):
    def __init__(self, label):
        self.label = label

    def adapt(self, network, support):
        logits = torch.eye(int(support.labels.max()) + 1)[self.label]
        return lambda images: logits.expand(len(images), -1)
"""


def test_a_users_adapter_takes_the_sanitizers_place(files, cli, tmp_path):
    (tmp_path / "mine.py").write_text(OWN)
    done = cli("classify", *files, "--adapter", "mine.py:Fixed", "--adapter-arg", "label=3")
    rows = list(csv.DictReader(io.StringIO(done.stdout)))
    assert {row["label"] for row in rows} == {"five"}
    assert float(rows[0]["confidence"]) == pytest.approx(np.e / (np.e + 6), abs=1e-4)
    assert (
        "takes its place"
        in cli(
            "classify",
            *files,
            "--adapter",
            "mine.py:Fixed",
            "--adapter-arg",
            "label=3",
            "--steps",
            2,
        ).stderr
    )


@pytest.mark.slow
def test_a_users_model_is_named_or_handed_over(files, run, cli):
    code = f"{Path(__file__).parents[2] / 'examples' / 'my_model.py'}:SmallResNet"
    trained = run(f"model={code}", "model.args.width=4", "engine=auto", "attack=none")
    own = trained.folder / "checkpoints" / "clean.safetensors", *files[1:]
    named = classify(*own, model=code, model_args={"width": 4})
    module = runpy.run_path(code.rpartition(":")[0])["SmallResNet"](1, 4)
    for found in (named, classify(*own, model=module)):
        assert np.mean([p.label == LABELS[int(p.image.name[0])] for p in found]) > 2 / 7
    done = cli("classify", *own, "--steps", 3, "--model", code, "--model-arg", "width=4")
    assert [
        float(line.rpartition(",")[2]) for line in done.stdout.splitlines()[1:]
    ] == pytest.approx([each.confidence for each in named], abs=1e-4)
    assert "--model FILE.py:Name" in cli("classify", *own).stderr
    assert "Cannot use the checkpoint" in cli("classify", *own, "--model", code).stderr
    assert "needs no code of yours" in cli("classify", *files, "--model", code).stderr


def test_cohorts_that_agree_answer_as_their_model_does_and_certify_it(files, cohorts):
    alone, voted = (classify(*each, steps=None, as_is=True) for each in (files, cohorts()))
    assert [each.label for each in voted] == [each.label for each in alone]
    assert {each.certified for each in alone} == {None}
    assert {each.certified for each in voted} == {1, 2}


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"steps": None, "as_is": True}, {}], ids=["as is", "sanitized"]
)
def test_a_ruined_cohort_changes_no_certified_label(cohorts, options):
    honest = classify(*cohorts(*cohorts.others), **options)
    attacked = classify(*cohorts(3e38, *cohorts.others[1:]), **options)
    certified = [n for n, each in enumerate(honest) if each.certified]
    assert 0 < len(certified) < len(honest)
    assert [attacked[n].label for n in certified] == [honest[n].label for n in certified]


def test_the_command_gives_the_certificate_and_can_abstain(files, cohorts, cli):
    done = cli("classify", *cohorts(*cohorts.others), "--as-is", "--abstain", "--tolerate", 2)
    rows = list(csv.DictReader(io.StringIO(done.stdout)))
    assert {(row["certified"] == "2", bool(row["label"])) for row in rows} == {
        (True, True),
        (False, False),
    }
    assert "needs the models of 7 or more" in cli("classify", *cohorts(), "--tolerate", 3).stderr
    assert "needs the models of 3 or more" in cli("classify", *files, "--abstain").stderr


@pytest.mark.slow
def test_the_cost_is_told_on_images_that_the_student_never_saw(files, many, cli, monkeypatch):
    given, run = [], Preparation.run
    monkeypatch.setattr(Preparation, "run", lambda *a: given.extend(a[0].classes) or run(*a))
    done = cli("classify", files[0], many, files[2], "--steps", 2, "--no-cache")
    assert "Accuracy on 21 held-out images" in done.stderr
    assert sum(map(len, given)) == 2 * (70 - 21)  # each also centred and scaled
    assert "held-out" not in cli("classify", files[0], many, files[2], "--as-is").stderr


def test_a_student_starts_only_from_what_the_user_trusts(files, monkeypatch, tmp_path):
    made, run = [], Preparation.run
    monkeypatch.setattr(Preparation, "run", lambda *a: made.append(run(*a)) or made[-1])
    model, _ = load_untrusted(files[0])
    trusted = model.initialize(np.random.default_rng(7))
    save_checkpoint(start := tmp_path / "trusted.safetensors", model, Checkpoint(trusted, 0))
    classify(*files, start=start, steps=1)
    np.testing.assert_allclose(unpacked(made[0], model).weights, trusted, atol=0.02)
    for wrong, cause in [("pretrained", "this one's does not"), (files[0], "checkpoint itself")]:
        with pytest.raises(fedmeta.FedmetaError, match=cause):
            classify(*files, start=wrong)


def test_a_checkpoints_frozen_tensors_never_reach_a_pretrained_student(files, tmp_path):
    module = nn.Sequential(nn.Conv2d(1, 2, 9, 9).requires_grad_(False), nn.Conv2d(2, 4, 1))
    model = HandedModel(5, module=module).settled()
    planted = {"embedding.0.weight": np.ones((2, 1, 9, 9), np.float32)}
    hostile = with_given(model, planted)
    object.__setattr__(hostile, "name", "custom")
    weights = hostile.start(np.random.default_rng(0))
    save_checkpoint(file := tmp_path / "hostile.safetensors", hostile, Checkpoint(weights, 1))
    with pytest.raises(fedmeta.FedmetaError, match="does not vouch for"):
        classify(file, *files[1:], model=module, start="pretrained")
