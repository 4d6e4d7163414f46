"""The base of algorithms that are written as a PyTorch loss: MAML, and users' algorithms."""

from abc import abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, NamedTuple

from fedmeta.core.arrays import Floats
from fedmeta.data.episodes import Examples
from fedmeta.learning.algorithms.episodic import Episodic
from fedmeta.learning.engines.base import Engine

if TYPE_CHECKING:
    from torch import Tensor

    from fedmeta.learning.network import Network


class Batch(NamedTuple):
    images: "Tensor"  # floats from 0 to 1, of shape (count, channels, size, size)
    labels: "Tensor"  # from 0 to ways - 1


class Autograd(Episodic):
    needs_autograd = True

    @abstractmethod
    def loss(self, network: "Network", support: Batch, queries: Batch) -> "Tensor":
        """Return one episode's loss. Several threads call this at once."""

    def gradient(
        self, engine: Engine, weights: Floats, support: Examples, queries: Examples
    ) -> Floats:
        from fedmeta.learning.engines.reference import ReferenceEngine
        from fedmeta.learning.network import channels_first

        assert isinstance(engine, ReferenceEngine)
        batches = [
            Batch(channels_first(engine.tensor(each.images)), engine.tensor(each.labels))
            for each in (support, queries)
        ]

        def loss(network: "Network") -> "Tensor":
            with self._drawing(weights, support.images):
                return self.loss(network, *batches)

        return engine.differentiate(weights, support.images, loss)

    def _drawing(self, weights: Floats, images: Floats) -> AbstractContextManager[None]:
        """Return a context that seeds PyTorch's generator, for a loss that draws from it."""
        return nullcontext()
