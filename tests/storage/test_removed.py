"""Stored runs that used methods which fedmeta no longer has."""

import json
import shutil
from pathlib import Path

import pytest

import fedmeta
from fedmeta.core.errors import ConfigError, RunError
from fedmeta.core.progress import Progress
from fedmeta.experiment import simulation
from fedmeta.reports.comparing.adapters import readings_of
from fedmeta.reports.comparing.observations import observe

HERE = Path(__file__).parent


def copy_of(name, to, settings=None):
    """Format 4 has no checksums, so this gives the run that those settings would have stored."""
    folder = shutil.copytree(HERE / name, to)
    stored = json.loads((folder / "run.json").read_text())
    for key, value in (settings or {}).items():
        *sections, last = key.split(".")
        section = stored["config"]
        for each in sections:
            section = section[each]
        section[last] = value
    (folder / "run.json").write_text(json.dumps(stored))
    return folder


def test_rows_of_the_earlier_sanitizer_keep_a_name_of_their_own():
    run = fedmeta.load(HERE / "format2")
    stored = json.loads((HERE / "format2" / "summary.json").read_text())["results"]
    names = ["finetune", "attention_distil", "attention_alone"]
    assert run.results == [row | {"adapter": name} for row, name in zip(stored, names, strict=True)]
    assert run.model("clean") is not None
    readings = readings_of(observe([HERE / "format2", HERE / "format4"]).everything)
    assert set(readings.label) == {*names, "sanitize", "local_only"}


def test_evaluating_a_removed_adapter_is_refused_with_an_argument_that_works(tmp_path, no_report):
    folder = copy_of("format2", tmp_path / "old")
    with pytest.raises(ConfigError, match="no longer has attention_distil") as refusal:
        fedmeta.evaluate(folder, quiet=True)
    again = fedmeta.evaluate(folder, [str(refusal.value).split("'")[-2]], quiet=True)
    assert [row["adapter"] for row in again.results] == ["finetune", "sanitize"]


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("format2", {}, "defense=attention_distil"),
        ("format3", {}, "eval.sanitize.warp_teacher"),  # which it did without a setting
        ("format4", {"attack.name": "adaptive"}, "attack=adaptive"),
        ("format4", {"attack.name": "skew", "attack.skew_whiten": 0.5}, "attack.skew_whiten=0.5"),
        ("format4", {"eval.sanitize.whiten": 0.25}, "eval.sanitize.whiten=0.25"),
        ("format4", {"eval.sanitize.warp_teacher": True}, "eval.sanitize.warp_teacher"),
    ],
)
def test_a_run_that_needs_removed_code_is_not_resumed(name, settings, cause, tmp_path, content_of):
    folder = copy_of(name, tmp_path / "old", settings)
    (folder / "summary.json").unlink()
    (folder / ".lock").touch()
    before = content_of(folder)
    with pytest.raises(RunError, match=f"no longer has {cause}.* init="):
        simulation.resume(folder, [], Progress())
    assert content_of(folder) == before


def test_whitened_rows_are_not_pooled_with_plain_ones_of_the_same_version(tmp_path):
    whitened = copy_of("format4", tmp_path / "old", {"eval.sanitize.whiten": 0.25, "seed": 1})
    readings = readings_of(observe([HERE / "format4", whitened]).everything)
    labels = [each for each in readings.label if each.startswith("sanitize")]
    assert len(set(labels)) == 2
    assert "whiten=0.25" in labels[1]


def test_an_evaluation_of_a_whitened_run_says_that_it_is_not_whitened(tmp_path, no_report, caplog):
    folder = copy_of("format4", tmp_path / "old", {"eval.sanitize.whiten": 0.25})
    again = fedmeta.evaluate(folder, quiet=True)
    assert "This run had eval.sanitize.whiten" in caplog.text
    assert "whiten" not in json.dumps(json.loads((again.folder / "run.json").read_text())["config"])


@pytest.mark.parametrize(
    "argument",
    [
        "attack=adaptive",
        "defense=attention_distil",
        "algorithm.adapter=attention_distil",
        "eval.adapters=[finetune,attention_alone]",
        "eval.sanitize.whiten=0.25",
        "attack.skew_whiten=0.25",
        "removed.whiten=0.25",
    ],
)
def test_a_new_run_cannot_choose_what_was_removed(argument, tmp_path):
    with pytest.raises(ConfigError, match=r"adaptive|attention_|whiten|removed") as refusal:
        fedmeta.run(["experiment=smoke", argument, f"out={tmp_path / 'new'}"], quiet=True)
    assert "attention_" not in str(refusal.value).partition("Choose from")[2]
    assert not (tmp_path / "new").exists()
