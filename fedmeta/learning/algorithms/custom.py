"""A user's `Algorithm`, seeded and checked."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

from fedmeta.core.arrays import Floats
from fedmeta.core.plugins import CUSTOM, Plugin
from fedmeta.learning.algorithms.autograd import Autograd, Batch

if TYPE_CHECKING:
    from torch import Tensor

    from fedmeta.learning.network import Network

_DRAWS: dict[Plugin, bool] = {}  # whether its first call drew a random number


class Algorithm(ABC):
    """A meta-learning objective. Each client descends it by Adam, a meta-batch at a time."""

    @abstractmethod
    def loss(self, network: "Network", support: Batch, queries: Batch) -> "Tensor":
        """Return one episode's loss. Several threads call this at once."""


class CustomAlgorithm(Autograd):
    name = CUSTOM
    about = "descends your loss"

    def __init__(self, plugin: Plugin) -> None:
        self._plugin, self._algorithm = plugin, plugin.build(Algorithm)

    def loss(self, network: "Network", support: Batch, queries: Batch) -> "Tensor":
        from torch import Tensor

        # Users' code may call `view`, which fails on the engine's channels-last images.
        support, queries = (Batch(e.images.contiguous(), e.labels) for e in (support, queries))
        with self._plugin.blamed():
            value = self._algorithm.loss(network, support, queries)
            if not (isinstance(value, Tensor) and value.numel() == 1 and value.requires_grad):
                raise TypeError("`loss` must return one number, as a tensor with a gradient")
        return value

    @contextmanager
    def _drawing(self, weights: Floats, images: Floats) -> Iterator[None]:
        """Seeding admits one thread at a time, so a loss that draws nothing is spared it."""
        import torch

        from fedmeta.models.generator import seed_of, seeded

        with seeded(seed_of(weights, images)) if _DRAWS.get(self._plugin, True) else nullcontext():
            before = torch.get_rng_state()
            yield
            _DRAWS.setdefault(self._plugin, not torch.equal(before, torch.get_rng_state()))
