"""Settling a run's backbone, before its images are read at the size that this can use."""

import os
from dataclasses import replace
from typing import Any

from fedmeta.config.schema import Config
from fedmeta.core.files import user_path
from fedmeta.core.settings import limits_in, specs_of
from fedmeta.data.settings import DataSettings
from fedmeta.models.backbones import BackboneModel
from fedmeta.models.base import MODELS
from fedmeta.models.pretrained.files import VARIABLE, remember


def model_settings(config: Config) -> dict[str, Any]:
    """Return the fields that the run's model has beside its sizes."""
    settings = {name: getattr(config.model, name) for name in specs_of(MODELS[config.model.name])}
    if not config.has_backbone:
        return settings
    return settings | {"folder": config.model.weights, "stores_features": config.cache}


def with_backbone(config: Config) -> Config:
    """Return `config` with its backbone's folder, size and hash, if it has a backbone."""
    if not issubclass(kind := MODELS[config.model.name], BackboneModel):
        return config
    model = kind(config.task.ways, **model_settings(config)).settled()
    pinned: dict[str, Any] = {"size": model.size, "backbone_sha256": model.backbone_sha256}
    named = model.folder or os.environ.get(VARIABLE)
    folder = str(user_path(named).resolve()) if named else None
    side = min(model.size or 0, int(limits_in(DataSettings)["largest_side"][1]))
    return replace(
        config,
        model=replace(config.model, weights=folder, **pinned),
        data=replace(config.data, largest_side=config.data.largest_side or side),
    )


def remember_backbone(config: Config) -> None:
    """Only a run that this user starts may say where a backbone lies."""
    settled = model_settings(config)
    if folder := settled.get("folder"):
        remember(folder, settled["backbone_sha256"])
