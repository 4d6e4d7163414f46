"""The losses that the fused kernels know. `Network.fit` takes any other of this form too."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from fedmeta.core.lazy import Tensor, functional
from fedmeta.learning.similarity import peer_cosines

Loss = Callable[[Any, Tensor, Tensor], Tensor]  # of a network, a batch's images and its targets


class Embedder(Protocol):
    def embed(self, images: Tensor) -> Tensor: ...


def cross_entropy(network: Callable[[Tensor], Tensor], images: Tensor, labels: Tensor) -> Tensor:
    """Return the mean cross-entropy of the head's logits."""
    return functional.cross_entropy(network(images), labels)


def embedding_mse(network: Embedder, images: Tensor, targets: Tensor) -> Tensor:
    """Return the mean squared distance of the unit-length embeddings from `targets`."""
    return (functional.normalize(network.embed(images)) - targets).square().sum(1).mean()


@dataclass(frozen=True)
class MatchingLoss:
    """Each image must attend to the others of its class, by a softmax over scaled cosines."""

    scale: float

    def __call__(self, network: Embedder, images: Tensor, labels: Tensor) -> Tensor:
        attention = (self.scale * peer_cosines(network.embed(images))).log_softmax(1)
        peers = (labels[:, None] == labels).fill_diagonal_(False)
        return -(attention.where(peers, 0).sum(1) / peers.sum(1).clamp_min(1)).mean()


def mixed_loss(labelled: Loss) -> Loss:
    """Return `embedding_mse` where a batch's targets are embeddings, and else `labelled`."""

    def loss(network: Embedder, images: Tensor, targets: Tensor) -> Tensor:
        return (embedding_mse if targets.is_floating_point() else labelled)(
            network, images, targets
        )

    return loss
