"""A large model divides its passes among the cores, and still repeats."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fedmeta
from fedmeta.learning import choice
from fedmeta.models.generator import keeping_threads
from fedmeta.storage.folder import RunFolder

SOURCE = """
import torch
from torch import nn

class Net(nn.Sequential):
    def __init__(self, width, log):
        super().__init__(nn.Flatten(), nn.Linear(28 * 28, width), nn.ReLU(), nn.Linear(width, 8))
        self.log = log

    def forward(self, images):
        if len(images) > 2:  # a trial pass has two
            with open(self.log, "a") as file:
                print(torch.get_num_threads(), file=file)
        return super().forward(images)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("width", "threads"), [(10, 1), (1300, 2)], ids=["small", "large"])
def test_the_threads_follow_the_model_and_not_the_workers(
    run, tmp_path, monkeypatch, no_report, width, threads
):
    monkeypatch.setattr(choice, "available_cores", lambda: 3)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    (tmp_path / "net.py").write_text(SOURCE)
    given = [f"model={tmp_path / 'net.py'}:Net", f"model.args.width={width}", "engine=auto"]
    given += [f"model.args.log={tmp_path / 'log'}", "recover.rounds=0", "pretrain.rounds=1"]
    given += [
        "pretrain.episodes=1",
        "attack.episodes=1",
        "eval.clients=1",
        "eval.models=[poisoned]",
    ]
    one, two = (run(*given, "eval.adapters=[finetune,sanitize]", f"workers={n}") for n in (1, 2))
    assert one.summary == two.summary
    assert RunFolder(one.folder).manifest().config["threads"] == threads
    assert set((tmp_path / "log").read_text().split()) == {str(threads)}
    (tmp_path / "log").unlink()
    fedmeta.evaluate(one.folder, ["threads=1"], quiet=True)
    assert set((tmp_path / "log").read_text().split()) == {"1"}


@pytest.mark.slow
def test_a_callers_later_threads_get_pytorchs_threads_as_they_were(run, no_report):
    with keeping_threads(), ThreadPoolExecutor(1) as later:
        torch.set_num_threads(3)
        run("attack=none")
        assert later.submit(torch.get_num_threads).result() == 3
