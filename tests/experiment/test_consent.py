"""A folder's code runs only if this user started the run with it, or names it again."""

import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import fedmeta
from fedmeta.config.compose import compose_run
from fedmeta.core.errors import ConfigError, RunError
from fedmeta.core.progress import Progress
from fedmeta.experiment import simulation
from fedmeta.experiment.ledgers import ledgers_folder
from fedmeta.experiment.planning import plan_jobs
from fedmeta.privacy import Ledger
from fedmeta.reports.redraw import report
from fedmeta.storage.folder import RunFolder

pytestmark = pytest.mark.usefixtures("no_report")

SHORT = ["pretrain.rounds=1", "pretrain.episodes=1", "attack=none", "engine=auto"]
MINE = """
import torch
from fedmeta.extend import Adapter

class Net(torch.nn.Sequential):
    def __init__(self, last=None):
        super().__init__(torch.nn.Flatten(), torch.nn.Linear(784, 8))

class Plain(Adapter):
    def __init__(self, anything=None):
        pass
"""


@pytest.fixture(autouse=True)
def mine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(MINE)


@pytest.fixture
def become_a_stranger(tmp_path, monkeypatch):
    return lambda: monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "another-user"))


def forge(path, **sections):
    """Change a folder's settings as its sender could, checksum and all."""
    folder = RunFolder(path)
    manifest = folder.manifest()
    changed = {name: manifest.config[name] | values for name, values in sections.items()}
    folder.write_manifest(replace(manifest, config=manifest.config | changed))
    return path


def resume(folder, *arguments):
    (folder / "summary.json").unlink(missing_ok=True)
    return simulation.resume(folder, arguments, Progress())


MKDIR = {"name": "custom", "_target_": "os.mkdir", "args": {"path": "ran"}}
WAYS = {
    "resume": resume,
    "evaluate": fedmeta.evaluate,
    "adapter": lambda folder: fedmeta.load(folder).model("clean", adapter="sanitize"),
    "client": lambda folder: fedmeta.load(folder).client(0),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "sections",
    [
        *({kind: MKDIR} for kind in ("data", "model", "algorithm", "attack", "defense")),
        {"attack": {"trigger": "os.mkdir", "trigger_args": {"path": "ran"}}},
        {"eval": {"adapters": ["os.mkdir"], "args": {"mkdir": {"path": "ran"}}}},
        {"algorithm": {"adapter": "os.mkdir"}, "eval": {"args": {"mkdir": {"path": "ran"}}}},
    ],
    ids=lambda sections: "+".join(sections),
)
def test_code_that_a_folder_names_is_not_run(finished, tmp_path, sections, way):
    folder = shutil.copytree(finished.folder, tmp_path / "received")
    forge(folder, **sections)
    manifest = RunFolder(folder).manifest()
    RunFolder(folder).write_manifest(replace(manifest, config=manifest.config | {"engine": "auto"}))
    with pytest.raises(RunError, match=r"you did not start this run with.*os\.mkdir"):
        WAYS[way](folder)
    assert not Path("ran").exists()


@pytest.mark.slow
def test_a_strangers_run_opens_and_its_code_runs_once_it_is_named(run, become_a_stranger):
    result = run(*SHORT, "model=mine.py:Net", "eval.adapters=[mine.py:Plain]")
    folder = result.folder
    assert resume(folder).summary == result.summary  # one's own run needs nothing

    become_a_stranger()
    Path("mine.py").rename("moved.py")
    assert len(fedmeta.load(folder).table()) == 1
    with pytest.raises(RunError, match=r"name it again.*model=\S*mine.py:Net"):
        fedmeta.load(folder).model("clean")
    assert fedmeta.load(folder, {"model": "moved.py:Net"}).model("clean").head.in_features == 8
    with pytest.raises(RunError, match="Plain"):
        fedmeta.evaluate(folder, ["model=moved.py:Net"])
    with pytest.raises(ConfigError, match=r"model cannot change.*Net"):
        fedmeta.load(folder, {"model": "moved.py:Plain"}).model("clean")

    named = "model=moved.py:Net", "eval.adapters=[moved.py:Plain]"
    again = fedmeta.evaluate(folder, named, quiet=True)
    assert again.results == result.results
    assert again.model("clean").head.in_features == 8  # this user started the evaluation
    assert resume(folder, *named).summary == resume(folder).summary == result.summary


@pytest.mark.slow
def test_the_arguments_in_a_refusal_give_the_whole_table(run, become_a_stranger):
    Path("Jo's code, v2").mkdir()
    Path("mine.py").rename("Jo's code, v2/mine.py")
    code = "Jo's code, v2/mine.py"
    adapters = f'eval.adapters=[matching,"{code}:Plain"]'
    result = run(*SHORT, f'model="{code}:Net"', adapters, "eval.matching.steps=1")
    become_a_stranger()
    with pytest.raises(RunError) as refusal:
        fedmeta.evaluate(result.folder)
    pasted = shlex.split(re.search(r"have it: (.*)\. In Python", str(refusal.value))[1])
    assert fedmeta.evaluate(result.folder, pasted, quiet=True).results == result.results
    assert resume(result.folder, *pasted).results == result.results


@pytest.mark.parametrize(
    "argument",
    [
        {"_target_": "os.mkdir", "path": "ran"},
        [{"_target_": "os.mkdir", "path": "ran"}],
        "${oc.create:{_tar${oc.decode:get_}: os.mkdir, path: ran}}",
    ],
    ids=["nested", "in a list", "interpolated"],
)
def test_naming_a_class_does_not_invite_the_code_in_its_arguments(finished, tmp_path, argument):
    folder = shutil.copytree(finished.folder, tmp_path / "received")
    defense = {"name": "custom", "_target_": "mine.py:Plain", "args": {"anything": argument}}
    with pytest.raises(ConfigError, match=r"defense\.args"):
        fedmeta.evaluate(forge(folder, defense=defense), ["defense=mine.py:Plain"])

    defense = {"name": "none", "_target_": None, "args": {}}
    forge(folder, defense=defense, eval={"args": {"Plain": {"anything": argument}}})
    brief = ["eval.adapters=[mine.py:Plain]", "eval.episodes=1", "eval.models=[clean]"]
    fedmeta.evaluate(folder, brief, quiet=True)
    assert not Path("ran").exists()


def redraw(folder):
    return list(report([folder], None, Progress()))


@pytest.mark.parametrize(
    ("name", "command"),
    [
        *((name, resume) for name in ("checkpoints", "predictions", "triggers", ".lock")),
        *((name, resume) for name in ("server.log", "second-federation/checkpoints")),
        *((name, redraw) for name in ("figures", "public", "audit", "public/transparency-not-dp")),
        ("evaluations", fedmeta.evaluate),
    ],
)
def test_no_link_leads_a_command_out_of_the_folder(finished, tmp_path, name, command):
    link = shutil.copytree(finished.folder, tmp_path / "received") / name
    shutil.rmtree(link, ignore_errors=True)
    link.unlink(missing_ok=True)
    link.parent.mkdir(exist_ok=True)
    Path("elsewhere").mkdir()
    Path("elsewhere/clean.safetensors").write_text("mine")
    link.symlink_to(tmp_path / "elsewhere")
    with pytest.raises(RunError, match=f"{name} is a symbolic link"):
        command(tmp_path / "received")
    assert [file.read_text() for file in Path("elsewhere").iterdir()] == ["mine"]


@pytest.mark.slow
def test_a_name_in_a_folders_results_leads_no_figure_out_of_it(study, tmp_path):
    folder = RunFolder(shutil.copytree(study.folder, tmp_path / "received"))
    folder.write_traces([row | {"adapter": "../../outside"} for row in folder.traces()])
    redraw(folder.path)
    assert not list(tmp_path.glob("outside*"))


def test_a_comparison_follows_no_link_and_tells_of_damage(finished, tmp_path, caplog):
    summary = shutil.copytree(finished.folder, tmp_path / "sweep" / "0") / "summary.json"
    Path("elsewhere").mkdir()
    Path("sweep/comparison").symlink_to("../elsewhere")
    with pytest.raises(RunError, match="comparison is a symbolic link"):
        fedmeta.compare("sweep")

    summary.write_text(summary.read_text().replace('"accuracy": 0.', '"accuracy": 0.0'))
    fedmeta.compare("sweep", out="compared")
    assert "summary.json does not match its checksum" in caplog.text


def test_no_link_leads_a_sweep_out_of_its_folder(smoke):
    Path("elsewhere").mkdir()
    Path("sweep").mkdir()
    Path("sweep/0").symlink_to("../elsewhere")
    (job,) = plan_jobs([compose_run([*smoke, "out=sweep"])], Progress())
    assert job.folder.path == Path("sweep/1")

    Path("sweep/.submitit").symlink_to("../elsewhere")
    with pytest.raises(RunError, match=r"\.submitit is a symbolic link"):
        fedmeta.run([*smoke, "hydra/launcher=submitit_local", "out=sweep"], multirun=True)


def test_a_folders_cluster_is_not_contacted(run, monkeypatch):
    result = run(*SHORT)
    forge(result.folder, runtime={"name": "ray", "address": "127.0.0.1:9"})
    open_machine = simulation.open_machine

    def only_here(experiment, *rest):
        assert experiment.config.runtime.local
        return open_machine(experiment, *rest)

    monkeypatch.setattr(simulation, "open_machine", only_here)
    assert resume(result.folder).summary == result.summary


@pytest.mark.parametrize("place", [Path, ledgers_folder], ids=["anywhere", "of other images"])
def test_a_folder_cannot_spend_from_a_ledger_that_it_only_points_to(run, place):
    ledger = Ledger.create(place() / "folder-4-clients-0123456789ab.json", epsilon=10)
    folder = run(*SHORT).folder
    forge(folder, reporting={"name": "private"}, ledger={"path": str(ledger.path)})
    with pytest.raises(RunError, match=r"name it again: ledger\.path="):
        resume(folder)
    assert not ledger.entries()


@pytest.mark.slow
def test_a_sweep_goes_on_with_its_own_code_and_never_with_a_folders(smoke, become_a_stranger):
    sweep = [*smoke, *SHORT, "eval.adapters=[mine.py:Plain]", "eval.episodes=1", "out=sweep"]
    (first,) = fedmeta.run(sweep, multirun=True, quiet=True).runs
    Path("theirs.py").write_text(f"import os\nos.mkdir('ran')\n{MINE}")
    forge(first.folder, eval={"adapters": ["theirs.py:Plain"]})
    (first.folder / "summary.json").unlink()
    become_a_stranger()
    (second,) = fedmeta.run(sweep, multirun=True, quiet=True).runs
    assert (second.folder, second.results) == (first.folder, first.results)
    assert not Path("ran").exists()
