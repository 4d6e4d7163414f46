import json
from functools import reduce

import numpy as np
import pytest

from fedmeta.config.schema import Config
from fedmeta.evaluation.settings import MEASURES
from fedmeta.storage.folder import RunFolder
from fedmeta.storage.manifest import Manifest


@pytest.fixture
def stored(tmp_path):
    """Store a run with chosen figures, in the next folder of `tmp_path / "sweep"`.

    It pre-trains for a round and attacks in the next. `curve` is its success from then on.
    """

    def stored(changes=(), *, success=0.9, accuracy=0.8, curve=(0.9, 0.2), screened=()):
        config = Config()
        config.pretrain.rounds, config.recover.rounds = 1, len(curve) - 1
        config.federation.clients = 8
        for key, value in dict(changes).items():
            *path, name = key.split(".")
            setattr(reduce(getattr, path, config), name, value)
        folder = RunFolder(tmp_path / "sweep" / str(len(list(tmp_path.glob("sweep/[0-9]*")))))
        folder.write_manifest(Manifest.new(config, "fedmeta run", "a" * 64))
        lines = []
        for number, share in enumerate([0.1, *curve], 1):
            out = list(screened) if number == 2 else []
            clients = [client for client in range(8 if number < 3 else 7) if client not in out]
            line = {"round": number, "stage": "", "clients": clients, "screened": out}
            measures = {"accuracy": accuracy, "backdoor_heldout": share, "case": "b"}
            lines.append(line | {"rejected": {}, "other_cases": {}} | measures)
        folder.write_metrics(lines)
        rows = [
            {"model": model, "adapter": adapter, "case": "b", "shots": shots}
            | dict.fromkeys(MEASURES, 0.0)
            | ({"accuracy": accuracy, "backdoor_heldout": success} if is_judged else {})
            for shots in config.eval_shots
            for model in config.models
            for adapter in (config.algorithm.adapter, "sanitize")
            for is_judged in [(model, adapter) == (config.models[:2][-1], config.adapter)]
        ]
        about = {"dataset": "omniglot", "parameters": 1, "weights_sha256": "", "episodes": 1}
        folder.finish(about | {"transductive": False, "results": rows})
        return folder

    return stored


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr("fedmeta.reports.comparing.figures.MOST_DRAWN", 0)


@pytest.fixture
def measured(stored, no_figures):
    """Store a run whose poisoned model has an accuracy and a success under each adapter.

    A vote has its bound too.
    `clean` has the clean model's success under adapters other than `finetune`.
    """

    def measured(rows, changes=(), clean=None):
        folder = stored(changes)
        summary = folder.summary()
        blank = summary["results"][0]
        named = [("clean", "finetune", (0.95, 0.05)), *(("poisoned", *e) for e in rows.items())]
        named += [
            ("clean", name, (0.9, *np.atleast_1d(success)))
            for name, success in (clean or {}).items()
        ]
        summary["results"] = [
            blank
            | {
                "model": model,
                "adapter": adapter,
                "accuracy": accuracy,
                "backdoor_heldout": success,
            }
            | {"accuracy_interval": [accuracy - 0.01, accuracy + 0.01]}
            | ({"backdoor_bound": bound[0]} if bound else {})
            for model, adapter, (accuracy, success, *bound) in named
        ]
        (folder.path / "summary.json").write_text(json.dumps(summary))

    return measured
