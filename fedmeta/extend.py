"""What your own components are built on. See docs/extending.md.

A model needs nothing from here: it is any `torch.nn.Module`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from fedmeta.adapters.base import Adapter, Classifier
from fedmeta.adapters.local import Local, Support
from fedmeta.adapters.sanitizer import Sanitizer
from fedmeta.attacks.alterations import Examples
from fedmeta.attacks.base import Attack
from fedmeta.attacks.triggers.base import Trigger
from fedmeta.attacks.turn import Turn
from fedmeta.data.sets.custom import DataSet
from fedmeta.data.tensors import Batch
from fedmeta.evaluation.measures import Measure
from fedmeta.federation.defenses.base import ClientRound, Decision, Defense, SharedModel, Updates
from fedmeta.learning.algorithms.base import Algorithm
from fedmeta.learning.losses import MatchingLoss, cross_entropy, embedding_mse
from fedmeta.learning.optimizers import SGD, Adam, Muon, Optimizer, warm_up_and_decay

if TYPE_CHECKING:
    from fedmeta.learning.network import Network

__all__ = [
    "SGD",
    "Adam",
    "Adapter",
    "Algorithm",
    "Attack",
    "Batch",
    "Classifier",
    "ClientRound",
    "DataSet",
    "Decision",
    "Defense",
    "Examples",
    "Local",
    "MatchingLoss",
    "Measure",
    "Muon",
    "Network",
    "Optimizer",
    "Sanitizer",
    "SharedModel",
    "Support",
    "Trigger",
    "Turn",
    "Updates",
    "cross_entropy",
    "embedding_mse",
    "warm_up_and_decay",
]


def __getattr__(name: str) -> object:
    """Load PyTorch only for those who need it."""
    if name != "Network":
        raise AttributeError(f"module 'fedmeta.extend' has no attribute {name!r}")
    return import_module("fedmeta.learning.network").Network
