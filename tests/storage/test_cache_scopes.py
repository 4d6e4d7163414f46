"""The cache serves only what it can vouch for."""

import shutil
import sys
from pathlib import Path

import pytest

import fedmeta
from fedmeta.core.plugins import Plugin, PluginConfig
from fedmeta.core.progress import Progress
from fedmeta.experiment import simulation
from fedmeta.storage.versions import SOURCE, installed_versions, source_sha256

pytestmark = pytest.mark.usefixtures("no_report", "own_cache")

SHORT = ["pretrain.rounds=1", "pretrain.episodes=1", "attack.episodes=2", "recover.rounds=0"]
SHORT += ["engine=auto", "cache=true"]
# Each class reads a file, and notes in another that it has run.
READERS = """
from pathlib import Path

import torch
from fedmeta.extend import Adapter, Algorithm

def factor():
    with Path("calls").open("a") as calls:
        calls.write(".")
    return float(Path("factor").read_text())

class Scaled(Adapter):
    def prepare(self, network, local):
        for weights in network.parameters():
            weights.data *= factor()
        return network

class Loss(Algorithm):
    def loss(self, network, support, queries):
        return factor() * network.embed(support.images).mean()

class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(784, 8)
        self.factor = factor()

    def forward(self, images):
        return super().forward(images.flatten(1) + self.factor)
"""


@pytest.fixture(autouse=True)
def readers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("readers.py").write_text(READERS)
    Path("factor").write_text("1")


@pytest.mark.parametrize(
    "code",
    [
        "eval.adapters=[readers.py:Scaled]",
        pytest.param("algorithm=readers.py:Loss", marks=pytest.mark.slow),
        pytest.param("model=readers.py:Net", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_code_that_reads_a_changed_file_gives_what_it_gives_with_no_cache(run, code):
    before = run(*SHORT, code).summary
    Path("factor").write_text("-1")
    assert before != run(*SHORT, code).summary == run(*SHORT, code, "cache=false").summary


@pytest.mark.slow
def test_a_sweeps_jobs_share_what_a_users_code_has_trained_and_two_sweeps_do_not(smoke):
    def calls(*settings):
        Path("calls").write_text("")
        brief = ["attack=none", "eval.episodes=1", "eval.adapters=[finetune]"]
        arguments = [*smoke, *SHORT, *brief, "algorithm=readers.py:Loss", *settings]
        fedmeta.run(arguments, multirun=True, quiet=True)
        return len(Path("calls").read_text())

    assert calls("eval.queries=1,2", "out=two") == calls("eval.queries=1", "out=one") > 0


@pytest.mark.slow
def test_what_a_folder_brings_along_never_enters_the_cache(run, own_cache, tmp_path):
    """Somebody else's checkpoint would otherwise become this user's pre-trained model."""
    folder = run(*SHORT, "cache=true").folder
    for name in ("summary.json", "checkpoints/poisoned.safetensors"):
        (folder / name).unlink()
    assert list(own_cache.glob("attacks/*"))
    shutil.rmtree(own_cache / "attacks")
    simulation.resume(folder, [], Progress())
    assert not list(own_cache.glob("attacks/*"))


@pytest.mark.parametrize("target", ["{package}.code.Name", "file.py:Name"])
def test_the_hash_of_code_covers_the_users_packages(tmp_path, monkeypatch, target):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (package := tmp_path / f"package_{len(target)}").mkdir()
    (package / "code.py").write_text("RATE = 1")
    Path("file.py").write_text(f"import numpy\nfrom {package.name}.code import RATE")
    settings = PluginConfig(target.format(package=package.name))
    before = Plugin.find("algorithm", settings).sha256
    (package / "code.py").write_text("RATE = 2")
    assert Plugin.find("algorithm", settings).sha256 != before


def test_fedmetas_own_version_follows_its_arithmetic(tmp_path):
    litter = shutil.ignore_patterns("__pycache__")
    copy = shutil.copytree(Path(fedmeta.__file__).parent, tmp_path / "copy", ignore=litter)
    (copy / "cli" / "main.py").write_text("# edited")
    assert source_sha256(copy) == installed_versions()[SOURCE]
    (copy / "learning" / "losses.py").write_text("# edited")
    assert source_sha256(copy) != installed_versions()[SOURCE]
