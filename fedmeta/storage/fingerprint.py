"""What decides a run's results: its settings and its inputs."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path

from fedmeta.config.schema import Config
from fedmeta.core.files import Json
from fedmeta.core.plugins import KINDS, label_of
from fedmeta.core.settings import flatten

# Where and how quickly a run is made. Images and a backbone count by their hash.
_IDLE = (
    "out",
    "workers",
    "threads",
    "cache",
    "objective",
    "tensorboard",
    "runtime",
    "timeout",
    "ledger",
)
# What a run had that was stored before these could be chosen.
_ORIGINAL = {"image_size": 28, "channels": 1, "rotations": True, "drawings": True}
_HASH_DIGITS = 12


def outcome(config: Config, dataset_sha256: str, trigger: list[str] | None) -> Json:
    """Return a settled config's dotted keys, with a `.sha256` for each input outside it."""
    given = {key: value for key, value in asdict(config).items() if key not in _IDLE}
    removed = given.pop("removed")
    del given["defense"]["traits"], given["eval"]["controls"]  # they follow from the code
    settings = flatten(given) | removed
    del settings["data.root"], settings["model.weights"]
    settings |= {f"data.{k}": v for k, v in _ORIGINAL.items() if settings[f"data.{k}"] is None}
    for kind in KINDS:
        if target := settings[f"{kind}._target_"]:  # a file that has moved is the same code
            settings[f"{kind}._target_"] = target.rpartition(":")[2]
    for key in ("attack.trigger", "algorithm.adapter"):
        settings[key] = label_of(settings[key])
    settings["eval.adapters"] = [label_of(each) for each in settings["eval.adapters"]]
    settings["eval.measures"] = config.eval.own_measures or None
    settings["init"] = config.init and Path(config.init).name
    settings["data.images.sha256"] = dataset_sha256
    picture = trigger and hashlib.sha256(json.dumps(trigger).encode()).hexdigest()
    settings["attack.trigger.sha256"] = settings.pop("attack.trigger_sha256") or picture
    return {
        key: value[:_HASH_DIGITS] if value and is_hash(key) else value
        for key, value in settings.items()
    }


def is_hash(key: str) -> bool:
    return "args." not in key and (key.endswith("sha256") or key.startswith("eval.sha256."))
