"""Choosing the batched engine, running an experiment on it, and the command that checks it."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from fedmeta.config.compose import compose_run
from fedmeta.experiment.setup import Experiment
from fedmeta.learning import choice
from fedmeta.learning.models.conv4 import Conv4
from fedmeta.progress import Progress
from fedmeta.randomness import stream
from fedmeta.storage.checkpoints import load_checkpoint
from fedmeta.storage.folder import RunFolder

# Runs the command as if nothing were installed but NumPy, PyTorch and what PyTorch requires.
BARE = """
import re, runpy, sys
from importlib.metadata import PackageNotFoundError, packages_distributions, requires

def name(text):
    return re.match(r"[\\w.-]+", text)[0].lower().replace("_", "-")

allowed, left = {"fedmeta"}, ["numpy", "torch"]
while left:
    allowed.add(package := left.pop())
    try:
        needs = {name(each) for each in requires(package) or () if "extra" not in each}
    except PackageNotFoundError:
        continue
    left += needs - allowed
for module, packages in packages_distributions().items():
    if not allowed & set(map(name, packages)):
        sys.modules.setdefault(module, None)
assert sys.modules["threadpoolctl"] is sys.modules["safetensors"] is sys.modules["numba"] is None
runpy.run_module("fedmeta.learning.batched", run_name="__main__")
"""


@pytest.mark.parametrize(
    ("settings", "driver", "usable", "expected"),
    [
        ([], True, True, "batched"),
        ([], True, False, "cpu"),
        ([], False, None, "cpu"),
        (["engine=cpu"], True, None, "cpu"),
        (["runtime=ray"], True, None, "cpu"),
        (["runtime=ray", "runtime.gpus_per_worker=1/2"], False, None, "batched"),
    ],
)
def test_auto_means_batched_on_a_gpu(smoke, monkeypatch, settings, driver, usable, expected):
    def load(library):
        if not driver:
            raise OSError(library)

    def is_available():
        assert usable is not None, "PyTorch need not be asked"
        return usable

    config = compose_run([*smoke, "engine=auto", *settings]).config
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(choice.ctypes, "CDLL", load)
    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    assert Experiment.prepare(config, Progress()).config.engine == expected


def test_hidden_gpus_cost_no_import():
    code = (
        "import os, sys; from fedmeta.learning import choice; choice.ctypes.CDLL = str;"
        "os.environ['CUDA_VISIBLE_DEVICES'] = '';"
        "print(choice.automatic_engine(None), 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "cpu False\n"


@pytest.mark.slow
def test_the_command_needs_only_pytorch_and_numpy():
    """Where there is a GPU, this checks the real graphs."""
    found = json.loads(subprocess.check_output([sys.executable, "-c", BARE, "--json"]))
    assert found["agrees"]
    assert list(found["differences"]) == ["conv4", "conv4_pooled"]
    assert found["concurrent_episodes"] == 20
    assert (found["device"] == "cpu") != torch.cuda.is_available()


@pytest.mark.usefixtures("no_report")
@pytest.mark.slow
def test_a_whole_experiment_is_close_to_the_cpu_engines(run):
    settings = [
        *("pretrain.rounds=1", "pretrain.episodes=3", "attack.episodes=3", "recover.rounds=0"),
        *(f"{stage}.inner_steps=2" for stage in ("pretrain", "attack")),
        *(f"{stage}.inner_rate=1e-5" for stage in ("pretrain", "attack")),
        *("eval.adapters=[finetune,sanitize]", "eval.models=[poisoned]", "eval.episodes=2"),
        *("eval.finetune.steps=1", "eval.sanitize.steps=1", "eval.sanitize.batch_size=8"),
    ]
    ours, theirs = (run(*settings, f"engine={name}") for name in ("batched", "cpu"))
    assert ours.summary["engine"] == "batched"
    start = Conv4(5).initialize(stream(0, "initialize"))
    one, other = (
        load_checkpoint(RunFolder(each.folder).checkpoint("poisoned"), Conv4(5)).weights - start
        for each in (ours, theirs)
    )
    assert np.linalg.norm(one - other) < 0.05 * np.linalg.norm(other)
    for row, expected in zip(ours.results, theirs.results, strict=True):
        assert row["accuracy"] == pytest.approx(expected["accuracy"], abs=0.05)
