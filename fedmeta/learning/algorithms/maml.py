"""MAML and its first-order form (Finn, Abbeel and Levine, 2017)."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from fedmeta.core.arrays import Floats
from fedmeta.core.settings import positive, setting
from fedmeta.data.episodes import Examples
from fedmeta.learning.algorithms.autograd import Autograd, Batch
from fedmeta.learning.algorithms.episodic import Episodic
from fedmeta.learning.engines.base import Engine
from fedmeta.learning.head import supervised_gradient

if TYPE_CHECKING:
    from torch import Tensor

    from fedmeta.learning.network import Network


@dataclass
class _InnerSgd:
    steps: int = setting(1, "The steps of MAML's inner SGD.", (1, 100))
    rate: float = setting(0.1, "The rate of MAML's inner SGD.", positive(10))


class FirstOrderMaml(_InnerSgd, Episodic):
    name = "fomaml"
    about = "takes the queries' gradient after SGD on the support set"
    adapter = "sgd"

    def gradient(
        self, engine: Engine, weights: Floats, support: Examples, queries: Examples
    ) -> Floats:
        rate = np.float32(self.rate)
        for _ in range(self.steps):
            weights = weights - rate * supervised_gradient(engine, weights, support)
        return supervised_gradient(engine, weights, queries)


class Maml(_InnerSgd, Autograd):
    name = "maml"
    about = "differentiates the queries' loss through SGD on the support set"
    adapter = "sgd"

    def loss(self, network: "Network", support: Batch, queries: Batch) -> "Tensor":
        import torch

        def loss_on(batch: Batch, weights: dict[str, torch.Tensor]) -> torch.Tensor:
            logits = torch.func.functional_call(network, weights, batch.images)
            return torch.nn.functional.cross_entropy(logits, batch.labels)

        weights = network.trainable()
        for _ in range(self.steps):
            loss, values = loss_on(support, weights), list(weights.values())
            slopes = torch.autograd.grad(loss, values, create_graph=True, materialize_grads=True)
            pairs = zip(weights.items(), slopes, strict=True)
            weights = {name: value - self.rate * slope for (name, value), slope in pairs}
        return loss_on(queries, weights)

    def episodes_in_memory(self) -> int:
        return 1 + self.steps
