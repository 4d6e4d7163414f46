"""`format1/` to `format5/` are runs as those formats stored them, less their pictures.

`private/` is what a format 2 run stored of its private report.
"""

import json
import shutil
from pathlib import Path

import pytest

import fedmeta
from fedmeta.config.compose import restore
from fedmeta.core.progress import Progress
from fedmeta.experiment import simulation
from fedmeta.reports.public.page import write_public
from fedmeta.storage.checkpoints import is_whole
from fedmeta.storage.folder import RunFolder
from fedmeta.storage.migrations import upgraded

FORMAT_1 = Path(__file__).parent / "format1"


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(FORMAT_1, tmp_path / "old")


def assert_as_stored(result):
    stored = json.loads((FORMAT_1 / "summary.json").read_text())
    assert result.weights_sha256 == stored["weights_sha256"]
    assert [row["adapter"] for row in result.results] == ["finetune", "noisy_shifted"]
    for ours, theirs in zip(result.results, stored["results"], strict=True):
        for measure in ("accuracy", "main_accuracy", "backdoor_heldout"):
            # Another type of CPU may flip one answer.
            assert ours[measure] == pytest.approx(theirs[measure], abs=0.051)


@pytest.mark.slow
def test_format_1_opens_unchanged_and_evaluates_to_its_own_results(old, content_of):
    before = content_of(old)
    assert_as_stored(simulation.resume(old, [], Progress()))
    again = simulation.evaluate(old, [], Progress())
    assert_as_stored(again)
    assert RunFolder(again.folder).manifest().config["eval"]["noisy_shifted"]["keep"] == 0.4
    assert before.items() <= content_of(old).items()


@pytest.mark.slow
def test_format_1_gets_a_report_with_its_rows_names(old, cli, no_report):
    assert cli("report", old).returncode == 0
    assert "<td>noisy_shifted</td>" in (old / "report.html").read_text()


@pytest.mark.parametrize("number", [1, 2, 3, 4, 5])
def test_a_stored_command_is_shown_as_it_was_typed(number):
    folder = FORMAT_1.with_name(f"format{number}")
    typed = json.loads((folder / "run.json").read_text())["command"]
    assert RunFolder(folder).manifest().command == typed


def test_an_unfinished_format_1_run_is_measured_anew_and_says_so(old, no_report, caplog):
    (old / "summary.json").unlink()
    series = {"clean/sanitize/10/meta-test": {"accuracy": 0.125}}
    (old / "measured.json").write_text(json.dumps({"format": 1, "measured": series}))
    assert_as_stored(simulation.resume(old, [], Progress()))
    assert "has changed since this run began: fedmeta 0.1.0 to" in caplog.text


def test_a_stored_private_report_is_drawn_again_with_the_same_figures(tmp_path):
    stored = FORMAT_1.with_name("private")
    folder = RunFolder(shutil.copytree(stored, tmp_path / "run"))
    write_public(folder, restore(folder.manifest().config))
    then, now = (json.loads((p / "statistics.json").read_text()) for p in (stored, folder.public))
    for key in ("clients", "epsilon", "delta", "total", "ledger"):
        assert now[key] == then[key]
    for name, answer in then["statistics"].items():
        assert now["statistics"][name]["value"] == answer["value"]


@pytest.mark.parametrize("name", ["format3", "format4", "format5"])
def test_a_later_format_opens_unchanged_and_evaluates_to_its_own_results(name, tmp_path, no_report):
    folder = shutil.copytree(FORMAT_1.with_name(name), tmp_path / "old")
    stored = json.loads((folder / "summary.json").read_text())
    assert fedmeta.load(folder).results == stored["results"]
    again = fedmeta.evaluate(folder, quiet=True)
    assert [row["adapter"] for row in again.results] == [r["adapter"] for r in stored["results"]]
    # The students of the other rows are trained by today's recipe.
    ours, theirs = (
        next(row for row in rows if row["adapter"] == "finetune")
        for rows in (again.results, stored["results"])
    )
    assert ours["accuracy"] == pytest.approx(theirs["accuracy"], abs=0.051)


def test_format_4_has_its_predictions_and_no_checksum_is_missed(caplog):
    old = fedmeta.load(FORMAT_1.with_name("format4"))
    answers = old.predictions().query("adapter == 'finetune' and measure == 'accuracy'")
    assert answers["correct"].mean() == pytest.approx(old.results[0]["accuracy"])
    assert old.curves()["round"].tolist() == [1, 2]
    assert not caplog.text


@pytest.mark.parametrize(("given", "expected"), [(None, 0.3488), (1.5, 1.5)])
def test_an_older_run_of_alie_keeps_the_shift_that_it_had(given, expected):
    stored = json.loads((FORMAT_1.with_name("format3") / "run.json").read_text())
    stored["config"]["attack"] |= {"name": "alie", "attackers": 2, "z": given}
    stored["config"]["federation"] |= {"clients": 11, "per_round": None}
    z = restore(upgraded(stored)["config"]).attack.z
    assert z == pytest.approx(expected, abs=1e-4)  # with 4 of all 11 clients further out


def test_a_checkpoint_without_a_checksum_is_checked_by_its_weights_hash(tmp_path):
    stored = Path(__file__).parent / "format4" / "checkpoints" / "clean.safetensors"
    (damaged := tmp_path / stored.name).write_bytes(stored.read_bytes()[:-4] + b"oops")
    assert is_whole(stored)
    assert not is_whole(damaged)


def test_stored_cohorts_open_with_their_certificates_and_earlier_predictions_have_none():
    stored = fedmeta.load(FORMAT_1.with_name("format5"))
    (row,) = (each for each in stored.results if each["adapter"] == "vote")
    answers = stored.predictions().query("adapter == 'vote' and measure == 'accuracy'")
    assert (answers.correct & (answers.certified > 0)).mean() == pytest.approx(
        row["certified_accuracy"]
    )
    assert len({stored.model("clean", cohort=n).head.weight.sum().item() for n in range(3)}) == 3
    assert not fedmeta.load(FORMAT_1.with_name("format4")).predictions().certified.any()
