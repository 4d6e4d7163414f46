"""Sweeps that really train, as briefly as they can."""

import shlex
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fedmeta
from fedmeta.config.compose import command_for, compose_run, restore
from fedmeta.config.sweeps import compose_sweep
from fedmeta.core.errors import ConfigError, RunError
from fedmeta.core.progress import Progress
from fedmeta.experiment.setup import Experiment
from fedmeta.reports import redraw as reports
from fedmeta.reports.names import dataset_label
from fedmeta.storage.folder import RunFolder
from fedmeta.storage.places import holding

pytestmark = pytest.mark.usefixtures("no_figures")

BRIEF = ["experiment=smoke", "data=glyphs", "engine=cpu", "pretrain.rounds=1", "eval.every=0"]
BRIEF += ["pretrain.episodes=1", "attack.episodes=1", "eval.episodes=1", "eval.adapters=finetune"]

RULE = """
from fedmeta.extend import Decision, Defense

class First(Defense):
    def __init__(self, sound=True):
        self.sound = sound

    def aggregate(self, updates):
        assert self.sound, "on purpose"
        return Decision(updates.changes[0], rejected=range(1, len(updates.clients)))
"""


NOISE = """
import numpy as np
from fedmeta.extend import DataSet

class Noise(DataSet):
    def __init__(self, kinds):
        self.kinds = kinds

    def classes(self):
        return dict(enumerate(np.random.default_rng(0).random((self.kinds, 12, 16, 16))))
"""


@pytest.fixture
def sweep(tmp_path):
    return lambda *more: fedmeta.run(
        [*BRIEF, *more, f"out={tmp_path / 'sweep'}"], multirun=True, quiet=True
    )


@pytest.fixture
def rule(tmp_path):
    (tmp_path / "rule.py").write_text(RULE)
    return tmp_path / "rule.py"


@pytest.mark.slow
def test_a_sweeps_jobs_get_their_own_arguments_and_are_each_checked(rule):
    axes = ["experiment=smoke,paper", "attack=none,sign_flip", f"defense=median,{rule}:First"]
    jobs = compose_sweep([*axes, "seed=0,1", "defense.args.sound=true"])
    assert len(jobs) == 16
    for job in (jobs[5], jobs[7], jobs[14]):
        assert job == compose_run(job.overrides)
        assert restore(asdict(job.config)) == job.config
    assert [job.config.defense.args for job in jobs[:4:2]] == [{}, {"sound": True}]

    jobs = compose_sweep(["task.shots=1,2", "seed=0,1", "data.split_seed=${seed}"])
    assert [job.config.data.split_seed for job in jobs] == [0, 1, 0, 1]
    with pytest.raises(ConfigError, match="leaves none"):  # only the last pair is impossible
        compose_sweep(["federation.clients=4,2", "attack.attackers=1,2"])


@pytest.mark.slow
def test_a_sweep_that_is_extended_and_reordered_runs_only_what_is_new(sweep, tmp_path, content_of):
    first = sweep("attack=boosted,sign_flip", "defense=none,sanitize", "seed=5")
    before = [content_of(run.folder) for run in first.runs]
    again = sweep("seed=5", "defense=median,sanitize,none", "attack=sign_flip,boosted", "workers=1")
    assert [content_of(run.folder) for run in first.runs] == before
    assert {(row["attack"], row["defense"]): Path(row["folder"]).name for row in again.rows} == {
        ("boosted", "none"): "0",
        ("boosted", "sanitize"): "1",
        ("sign_flip", "none"): "2",
        ("sign_flip", "sanitize"): "3",
        ("sign_flip", "median"): "4",
        ("boosted", "median"): "5",
    }
    judged = {(row["model"], row["adapter"]): row for row in again.runs[1].results}
    assert again.rows[1]["accuracy"] == judged["poisoned", "sanitize"]["accuracy"]
    assert again.rows == fedmeta.compare(tmp_path / "sweep").rows

    job = again.runs[2]
    assert "<img" not in job.report.read_text()
    assert list(reports.report([job.folder], None, Progress())) == [job.report]
    assert "<img" in job.report.read_text()


@pytest.mark.slow
def test_changed_code_runs_again_and_is_not_pooled_with_the_old(sweep, rule, caplog):
    (row,) = sweep(f"defense={rule}:First").rows
    # It keeps client 0, of the benign 0, 1 and 2.
    assert (row["benign_rejected"], row["attackers_rejected"]) == (pytest.approx(2 / 3), 1)
    moved = shutil.move(rule, rule.with_name("moved.py"))
    assert len(sweep(f"defense={moved}:First").runs) == 1

    moved.write_text(RULE.replace("changes[0]", "changes[0] / 2"))
    result = sweep(f"defense={moved}:First")
    assert "the code of the defense changed" in caplog.text
    assert len({row["defense.sha256"] for row in result.rows}) == 2
    assert {cell["n"] for cell in result.cells} == {1}


@pytest.mark.slow
def test_a_failed_job_is_named_and_the_others_are_compared(sweep, rule, tmp_path):
    with pytest.raises(RunError, match="1 of 2 jobs failed"):
        sweep(f"defense={rule}:First", "defense.args.sound=false,true")
    assert "on purpose" in (tmp_path / "sweep" / "report.html").read_text()
    result = fedmeta.compare(tmp_path / "sweep")
    assert "on purpose" in result.left_out[tmp_path / "sweep" / "0"]
    assert len(result.runs) == 1


def test_two_sweeps_never_share_a_folder_at_once(sweep, tmp_path):
    with holding(tmp_path / "sweep"), pytest.raises(RunError, match="Another fedmeta process"):
        sweep()


@pytest.mark.slow
def test_a_users_colour_images_get_their_name_and_a_command_that_works_anywhere(
    tmp_path, monkeypatch
):
    rng = np.random.default_rng(0)
    for number in range(36):
        (folder := tmp_path / "花 $x^$" / f"class {number}").mkdir(parents=True)
        for index in range(12):
            Image.fromarray(rng.integers(256, size=(16, 16, 3), dtype=np.uint8)).save(
                folder / f"{index}.png"
            )
    monkeypatch.chdir(tmp_path)
    own = ["data=folder", "data.root=花 $x^$", "data.image_size=16", "federation.clients=2"]
    own += ["task.shots=2", "algorithm=prototypical", "engine=auto"]
    result = fedmeta.run([*BRIEF, *own, "out=run"], quiet=True)
    page = result.report.read_text()
    assert "Data: 花 $x^$." in page
    assert "under prototypes" in page
    assert "drawings of" not in page
    command = shlex.split(RunFolder(result.folder).manifest().command)

    monkeypatch.chdir(tmp_path / "run")
    (again,) = fedmeta.run([*command[2:], "out=again"], multirun=True, quiet=True).runs
    assert again.summary == result.summary


@pytest.mark.parametrize("key", ["data", "data._target_"])
def test_the_command_names_a_users_data_by_its_whole_path(key, tmp_path, monkeypatch):
    (tmp_path / "my, own.py").write_text(NOISE)
    monkeypatch.chdir(tmp_path)
    job = compose_run([f"{key}='my, own.py:Noise'", "+data.kinds=60", "task.shots=2"])
    first = Experiment.prepare(job.config, Progress())
    assert dataset_label(first.config) == "Noise"
    monkeypatch.chdir(tmp_path.parent)
    again = compose_run(shlex.split(command_for(job, first.config))[2:])
    assert Experiment.prepare(again.config, Progress()).config == first.config
