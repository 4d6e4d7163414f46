"""What your own data, algorithms, attacks and defences are built on. See docs/extending.md.

A model needs nothing from here: it is any `torch.nn.Module`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from fedmeta.attacks.base import Turn
from fedmeta.attacks.custom import Attack
from fedmeta.data.episodes import Examples
from fedmeta.data.sets.custom import DataSet
from fedmeta.learning.algorithms.autograd import Batch
from fedmeta.learning.algorithms.custom import Algorithm
from fedmeta.server.aggregators.base import Decision, Updates
from fedmeta.server.aggregators.custom import Defense

if TYPE_CHECKING:
    from fedmeta.learning.engines.reference import Network

__all__ = [
    "Algorithm",
    "Attack",
    "Batch",
    "DataSet",
    "Decision",
    "Defense",
    "Examples",
    "Network",
    "Turn",
    "Updates",
]


def __getattr__(name: str) -> object:
    """Load PyTorch only for those who write an algorithm."""
    if name != "Network":
        raise AttributeError(f"module 'fedmeta.extend' has no attribute {name!r}")
    return import_module("fedmeta.learning.engines.reference").Network
