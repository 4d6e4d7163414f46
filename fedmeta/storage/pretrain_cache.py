"""Pre-trained weights, kept under everything that determines them and nothing else."""

import hashlib
import json
import threading
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from pathlib import Path

from fedmeta.config.schema import Config
from fedmeta.errors import RunError
from fedmeta.files import cache_folder
from fedmeta.learning.models.base import Model
from fedmeta.storage.checkpoints import Checkpoint, load_checkpoint, save_checkpoint
from fedmeta.storage.versions import installed_versions

_VERSION = 1  # raise it with any change to pre-training's arithmetic or sampling
_CLAIMS: dict[Path, threading.Lock] = {}


class PretrainCache:
    """Holds the weights after the last round, and after the rounds that curves have measured."""

    def __init__(self, config: Config, dataset_sha256: str, model: Model) -> None:
        determinants: list[object] = [
            federation_of(config, dataset_sha256),
            asdict(config.pretrain),
        ]
        determinants += [config.federation.clients, config.per_round, _aggregation(config)]
        self._folder = cache_folder() / "pretrained" / digest(determinants)
        self._model = model

    def claim(self) -> AbstractContextManager[object]:
        """Hold this while training, so that a sweep's parallel jobs wait and do not repeat it."""
        return _CLAIMS.setdefault(self._folder, threading.Lock())

    def store(self, checkpoint: Checkpoint) -> None:
        save_checkpoint(self._path(checkpoint.round_number), self._model, checkpoint)

    def load(self, round_number: int) -> Checkpoint | None:
        """Return None for a round that is absent or damaged."""
        try:
            return load_checkpoint(self._path(round_number), self._model)
        except RunError:
            return None

    def _path(self, round_number: int) -> Path:
        return self._folder / f"{round_number}.safetensors"


def federation_of(config: Config, dataset_sha256: str) -> object:
    """Return what determines every client's data, and how it trains."""
    parts = [replace(config.data, root=None), config.model, config.algorithm]
    return [
        [_VERSION, installed_versions(), config.seed, config.engine, dataset_sha256],
        [config.targets, config.attack.backdoor, config.attack.case == "a"],
        [*map(asdict, parts), asdict(config.task)],
    ]


def digest(determinants: object) -> str:
    return hashlib.sha256(json.dumps(determinants, sort_keys=True).encode()).hexdigest()[:24]


def _aggregation(config: Config) -> list[object]:
    settings = config.aggregation
    return [settings.max_examples, settings.max_norm, settings.name == "secure" and settings.range]
