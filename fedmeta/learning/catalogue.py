"""Choosing a model by name."""

from typing import Any

from fedmeta.config.plugin import CUSTOM
from fedmeta.learning.models.base import Model
from fedmeta.learning.models.conv4 import MODELS, Conv4
from fedmeta.plugins import Plugin


def create_model(name: str, ways: int, own: Plugin | None = None, **sizes: Any) -> Model:
    """`sizes` are the other fields of a `Model`. Raises `ValueError` if there is no such model."""
    if name == CUSTOM and own:
        from fedmeta.learning.own_model import OwnModel  # loads PyTorch

        return OwnModel(ways, plugin=own, **sizes)
    if name not in MODELS:
        raise ValueError(f"the model {name} is unknown")
    model = Conv4(ways, pooled=name == "conv4_pooled", **sizes)
    if not model.features:
        raise ValueError(f"{name} pools four times, so it needs images of side 16 or more")
    return model
