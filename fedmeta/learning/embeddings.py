"""Making an arbitrary `nn.Module` fit to be an embedding.

Only trainable parameters are averaged and stored. Batch normalisation keeps no running
statistics, as in Conv4. Other buffers and frozen parameters keep their initial values.
"""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedmeta.errors import ConfigError
from fedmeta.learning.generator import seeded

MOST_PARAMETERS = 200_000_000

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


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


class Embedding:
    """A module built under `seed`, for images of `shape`: (channels, size, size)."""

    features: int  # these two are set by `probed`
    is_random: bool

    def __init__(
        self,
        build: Callable[[], nn.Module],
        seed: int,
        shape: tuple[int, int, int],
        name: str,
        blamed: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._images, self._name, self._blamed = torch.zeros(2, *shape), name, blamed
        with seeded(seed):
            self.module = build().float()
            if any(map(nn.parameter.is_lazy, self.module.parameters())):
                with blamed(), torch.no_grad():
                    self.module(self._images.clone())
        self._replace_batch_norms()
        named = self.module.train().named_parameters("embedding")
        self.trainable = {key: each for key, each in named if each.requires_grad}

    def probed(self) -> Self:
        """Apply the module once, to check it and to learn its width."""
        with seeded(0), self._blamed(), torch.no_grad():
            before = torch.get_rng_state()
            features = copy.deepcopy(self.module)(self._images)
            self.is_random = not torch.equal(before, torch.get_rng_state())
        if not isinstance(features, Tensor) or features.ndim < 2 or len(features) != 2:
            raise ConfigError(
                f"The model {self._name} must return one tensor, with a row for each image."
            )
        count = sum(each.numel() for each in self.trainable.values())
        if not 0 < count <= MOST_PARAMETERS:
            raise ConfigError(
                f"The model {self._name} has {count:,} trainable parameters. It needs from 1 to "
                f"{MOST_PARAMETERS:,}."
            )
        self.features = features[0].numel()
        return self

    def _replace_batch_norms(self) -> None:
        for parent in list(self.module.modules()):
            for name, child in parent.named_children():
                if not isinstance(child, _BATCH_NORMS):
                    continue
                if type(child).forward not in [kind.forward for kind in _BATCH_NORMS]:
                    raise ConfigError(
                        f"The model {self._name} has a {type(child).__name__}, a batch "
                        "normalisation with a `forward` of its own, which fedmeta's would replace. "
                        "Use a plain one, followed by the rest."
                    )
                setattr(parent, name, SupportNorm(child))
