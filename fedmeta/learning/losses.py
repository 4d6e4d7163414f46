"""Algorithms that are written as a PyTorch loss: MAML, and a user's own."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.func import functional_call
from torch.nn import functional

from fedmeta.arrays import Floats
from fedmeta.data.episodes import Examples
from fedmeta.learning.engines.base import Engine
from fedmeta.learning.engines.reference import Network, ReferenceEngine
from fedmeta.learning.generator import seed_of, seeded
from fedmeta.plugins import Plugin

_DRAWS: dict[Plugin, bool] = {}


class Batch(NamedTuple):
    images: Tensor  # from 0 to 1, as a `Network` takes them
    labels: Tensor  # from 0 to ways - 1


class Algorithm(ABC):
    """A meta-learning objective. Each client descends it by Adam, a meta-batch at a time."""

    @abstractmethod
    def loss(self, network: Network, support: Batch, queries: Batch) -> Tensor:
        """Return one episode's loss. Several threads call this at once."""


@dataclass(frozen=True)
class Maml(Algorithm):
    """Finn, Abbeel and Levine (2017): the queries' loss after SGD on the support set."""

    steps: int
    rate: float

    def loss(self, network: Network, support: Batch, queries: Batch) -> Tensor:
        def loss_on(batch: Batch, weights: dict[str, Tensor]) -> Tensor:
            logits = functional_call(network, weights, batch.images)
            return functional.cross_entropy(logits, batch.labels)

        weights = network.trainable()
        for _ in range(self.steps):
            loss, values = loss_on(support, weights), list(weights.values())
            slopes = torch.autograd.grad(loss, values, create_graph=True, materialize_grads=True)
            pairs = zip(weights.items(), slopes, strict=True)
            weights = {name: value - self.rate * slope for (name, value), slope in pairs}
        return loss_on(queries, weights)


def loss_gradient(
    algorithm: Algorithm,
    own: Plugin | None,
    engine: Engine,
    weights: Floats,
    support: Examples,
    queries: Examples,
) -> Floats:
    assert isinstance(engine, ReferenceEngine)
    batches = [
        Batch(*(torch.tensor(part, device=engine.device) for part in (each.images, each.labels)))
        for each in (support, queries)
    ]

    def loss(network: Network) -> Tensor:
        with _watched(own, seed_of(weights, support.images)) if own else nullcontext():
            value = algorithm.loss(network, *batches)
            if not (isinstance(value, Tensor) and value.numel() == 1 and value.requires_grad):
                raise TypeError("`loss` must return one number, as a tensor with a gradient")
            return value

    return engine.differentiate(weights, support.images, loss)


@contextmanager
def _watched(own: Plugin, seed: int) -> Iterator[None]:
    """Seed a user's loss, one thread at a time, unless its first call drew nothing."""
    with own.blamed(), seeded(seed) if _DRAWS.get(own, True) else nullcontext():
        before = torch.get_rng_state()
        yield
        _DRAWS.setdefault(own, not torch.equal(before, torch.get_rng_state()))
