"""The `task`, `model` and `algorithm` settings."""

from dataclasses import dataclass

from fedmeta.core.plugins import ComponentConfig
from fedmeta.core.settings import setting
from fedmeta.data.settings import SHOTS
from fedmeta.learning.algorithms.base import ALGORITHMS, Algorithm


@dataclass
class TaskConfig:
    ways: int = setting(5, "N, the classes in an episode.", (2, 100))
    shots: int = setting(10, "K, the images of each class.", SHOTS)


@dataclass
class ModelConfig(ComponentConfig):
    name: str = "conv4"
    initial_sha256: str | None = None  # of its pretrained tensors, once a run has settled it


@ALGORITHMS.with_settings
class AlgorithmConfig(ComponentConfig):
    name: str = "reptile"
    adapter: str = setting(
        Algorithm.default_adapter, "The adapter behind the curves and comparisons."
    )
