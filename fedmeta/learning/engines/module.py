"""The reference engine for a model whose embedding is any `nn.Module`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from fedmeta.core.arrays import Floats
from fedmeta.learning.engines.reference import ReferenceEngine
from fedmeta.learning.network import Network, sped_up
from fedmeta.models.generator import seed_of, seeded
from fedmeta.models.module import ModuleModel


class ModuleEngine(ReferenceEngine):
    model: ModuleModel
    fuses_adam = True

    def module(self, weights: Floats) -> Network:
        return sped_up(super().module(weights), self.model, self.precision)

    @torch.no_grad()
    def embed(self, weights: Floats, images: Floats, support: int) -> Floats:
        network, given = self.module(weights).eval(), self.tensor(images)
        with self.computing(weights, images):
            features = network.embed(given, given[:support] if support < len(given) else None)
            return features.numpy(force=True)

    @contextmanager
    def computing(self, weights: Floats, images: Floats) -> Iterator[None]:
        draws: AbstractContextManager[None] = nullcontext()
        if self.model.template.is_random:
            draws = seeded(seed_of(weights, images))
        with draws, self.model.blamed():
            yield
