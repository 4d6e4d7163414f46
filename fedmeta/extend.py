"""What your own components are built on. See docs/extending.md.

A model needs nothing from here: it is any `torch.nn.Module`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from fedmeta.adapters.custom import Adapter, Local
from fedmeta.attacks.alterations import Examples
from fedmeta.attacks.base import Attack
from fedmeta.attacks.triggers.base import Trigger
from fedmeta.attacks.turn import Turn
from fedmeta.data.sets.custom import DataSet
from fedmeta.federation.defenses.base import Decision, Defense, Updates
from fedmeta.learning.algorithms.autograd import Batch
from fedmeta.learning.algorithms.custom import Algorithm

if TYPE_CHECKING:
    from fedmeta.learning.network import Network

__all__ = [
    "Adapter",
    "Algorithm",
    "Attack",
    "Batch",
    "DataSet",
    "Decision",
    "Defense",
    "Examples",
    "Local",
    "Network",
    "Trigger",
    "Turn",
    "Updates",
]


def __getattr__(name: str) -> object:
    """Load PyTorch only for those who need it."""
    if name != "Network":
        raise AttributeError(f"module 'fedmeta.extend' has no attribute {name!r}")
    return import_module("fedmeta.learning.network").Network
