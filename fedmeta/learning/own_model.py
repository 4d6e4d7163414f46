"""A user's own `nn.Module` as the embedding.

The rule for buffers: only trainable parameters are averaged and stored. Batch normalisation keeps
no running statistics, as in Conv4. Every other buffer, and each frozen parameter, keeps the value
that the constructor gave it.
"""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedmeta.arrays import Floats
from fedmeta.config.plugin import CUSTOM
from fedmeta.errors import ConfigError
from fedmeta.learning.engines.reference import Network, ReferenceEngine
from fedmeta.learning.generator import seed_of, seeded
from fedmeta.learning.models.base import Model, Shapes, draw_glorot
from fedmeta.plugins import Plugin

MOST_PARAMETERS = 200_000_000

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


@dataclass(frozen=True)
class OwnModel(Model):
    plugin: Plugin = field(kw_only=True)

    @property
    def name(self) -> str:
        return CUSTOM

    @cached_property
    def features(self) -> int:
        return _template(self).features

    @property
    def embedding_shapes(self) -> Shapes:
        return {name: tuple(each.shape) for name, each in _trainable(_template(self).module)}

    def initialize(self, rng: np.random.Generator) -> Floats:
        """The embedding starts as its constructor leaves it, and the head as Conv4's."""
        weights = np.zeros(self.parameters, np.float32)
        views = self.tensors(weights)
        for name, parameter in _trainable(_construct(self, int(rng.integers(2**62)))):
            views[name][...] = parameter.numpy(force=True)
        draw_glorot(rng, views["head.weight"])
        return weights


class SupportNorm(nn.Module):
    """Batch normalisation by the batch at hand, or by its first `support` images."""

    def __init__(self, norm: nn.modules.batchnorm._BatchNorm) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = norm.weight, norm.bias, norm.eps
        self.support: int | None = None

    def forward(self, x: Tensor) -> Tensor:
        mean = variance = None
        if self.support:
            others = [0, *range(2, x.ndim)]
            variance, mean = torch.var_mean(x[: self.support], others, correction=0)
        return functional.batch_norm(
            x, mean, variance, self.weight, self.bias, training=mean is None, eps=self.eps
        )


class OwnEngine(ReferenceEngine):
    model: OwnModel

    def module(self, weights: Floats) -> Network:
        embedding = copy.deepcopy(_template(self.model).module)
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
            return network.embed(self._tensor(images)).numpy(force=True)

    @contextmanager
    def computing(self, weights: Floats, images: Floats) -> Iterator[None]:
        draws: AbstractContextManager[None] = nullcontext()
        if _template(self.model).is_random:
            draws = seeded(seed_of(weights, images))
        with draws, self.model.plugin.blamed():
            yield


@dataclass(frozen=True)
class _Template:
    module: nn.Module
    features: int
    is_random: bool


@lru_cache(8)
def _template(model: OwnModel) -> _Template:
    module, name = _construct(model, 0), model.plugin.name
    images = torch.zeros(2, model.channels, model.image_size, model.image_size)
    with seeded(0), model.plugin.blamed(), torch.no_grad():
        before = torch.get_rng_state()
        features = copy.deepcopy(module)(images)
        is_random = not torch.equal(before, torch.get_rng_state())
    if not isinstance(features, Tensor) or features.ndim < 2 or len(features) != len(images):
        raise ConfigError(f"The model {name} must return one tensor, with a row for each image.")
    count = sum(each.numel() for _, each in _trainable(module))
    if not 0 < count <= MOST_PARAMETERS:
        raise ConfigError(
            f"The model {name} has {count:,} trainable parameters. It needs from 1 to "
            f"{MOST_PARAMETERS:,}."
        )
    return _Template(module, features[0].numel(), is_random)


def _construct(model: OwnModel, seed: int) -> nn.Module:
    size, channels = model.image_size, model.channels
    with seeded(seed):
        module = model.plugin.build(nn.Module, channels=channels, image_size=size).float()
        if any(map(nn.parameter.is_lazy, module.parameters())):
            with model.plugin.blamed(), torch.no_grad():
                module(torch.zeros(2, channels, size, size))
    for parent in list(module.modules()):
        for name, child in parent.named_children():
            if not isinstance(child, _BATCH_NORMS):
                continue
            if type(child).forward not in [kind.forward for kind in _BATCH_NORMS]:
                raise ConfigError(
                    f"The model {model.plugin.name} has a {type(child).__name__}, a batch "
                    "normalisation with a `forward` of its own, which fedmeta's would replace. Use "
                    "a plain one, followed by the rest."
                )
            setattr(parent, name, SupportNorm(child))
    return module.train()


def _trainable(module: nn.Module) -> list[tuple[str, nn.Parameter]]:
    return [
        (name, each) for name, each in module.named_parameters("embedding") if each.requires_grad
    ]
