"""Sanitized and pruned models, kept in memory and, across commands, in the cache folder."""

import hashlib
import json
from pathlib import Path

from fedmeta.arrays import Floats
from fedmeta.errors import RunError
from fedmeta.files import cache_folder
from fedmeta.learning.models.base import Model
from fedmeta.storage.checkpoints import Checkpoint, load_checkpoint, save_checkpoint
from fedmeta.storage.versions import installed_versions

_VERSION = 1  # raise it with any change to a preparation's arithmetic or sampling


class PreparedCache:
    """A `WeightCache` for one engine and model."""

    def __init__(self, engine: str, model: Model, *, on_disk: bool) -> None:
        self._model, self._on_disk = model, on_disk
        self._context = json.dumps([_VERSION, installed_versions(), engine, repr(model)])
        self._held: dict[str, Floats] = {}

    def get(self, key: str, /) -> Floats | None:
        """Return None for weights that are absent or damaged."""
        if key not in self._held and self._on_disk:
            try:
                self._held[key] = load_checkpoint(self._path(key), self._model).weights
            except RunError:
                return None
        return self._held.get(key)

    def __setitem__(self, key: str, weights: Floats, /) -> None:
        self._held[key] = weights
        if self._on_disk:
            save_checkpoint(self._path(key), self._model, Checkpoint(weights, 0))

    def _path(self, key: str) -> Path:
        name = hashlib.sha256((self._context + key).encode()).hexdigest()[:32]
        return cache_folder() / "prepared" / f"{name}.safetensors"
