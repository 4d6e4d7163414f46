"""The reference engine for a model whose embedding is any `nn.Module`."""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import nn

from fedmeta.arrays import Floats
from fedmeta.learning.embeddings import SupportNorm
from fedmeta.learning.engines.reference import Network, ReferenceEngine
from fedmeta.learning.generator import seed_of, seeded
from fedmeta.learning.models.module import ModuleModel


class ModuleEngine(ReferenceEngine):
    model: ModuleModel

    def module(self, weights: Floats) -> Network:
        embedding = copy.deepcopy(self.model.template.module)
        with torch.device("meta"):
            head = nn.Linear(self.model.features, self.model.outputs)
        network = Network(embedding.to(self.device), head.to_empty(device=self.device))
        network.load_state_dict(self._tensors(weights), strict=False)
        return network

    @torch.no_grad()
    def embed(self, weights: Floats, images: Floats, support: int) -> Floats:
        network = self.module(weights).eval()
        for layer in network.modules():
            if isinstance(layer, SupportNorm):
                layer.support = support
        with self.computing(weights, images):
            return network.embed(self.tensor(images)).numpy(force=True)

    @contextmanager
    def computing(self, weights: Floats, images: Floats) -> Iterator[None]:
        draws: AbstractContextManager[None] = nullcontext()
        if self.model.template.is_random:
            draws = seeded(seed_of(weights, images))
        with draws, self.model.blamed():
            yield
