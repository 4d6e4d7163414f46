"""Models whose embedding is any `nn.Module`, such as a user's. They run on the reference engine."""

from abc import abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

import numpy as np

from fedmeta.arrays import Floats, Rng
from fedmeta.learning.models.base import Model, Shapes, draw_glorot
from fedmeta.plugins import CUSTOM, Plugin

if TYPE_CHECKING:
    from torch import nn

    from fedmeta.learning.embeddings import Embedding


@dataclass(frozen=True)
class ModuleModel(Model):
    @abstractmethod
    def build(self) -> "nn.Module":
        """Return a new embedding for images of this model's size and channels."""

    def blamed(self) -> AbstractContextManager[None]:
        """Return the context in which the module's code runs."""
        return nullcontext()

    def embedding(self, seed: int) -> "Embedding":
        from fedmeta.learning.embeddings import Embedding

        shape = self.channels, self.image_size, self.image_size
        return Embedding(self.build, seed, shape, self.label, self.blamed)

    @property
    def label(self) -> str:
        return self.name

    @property
    def template(self) -> "Embedding":
        """The embedding under seed 0, which gives the shapes, buffers and frozen parameters."""
        return _template(self)

    @cached_property
    def features(self) -> int:
        return self.template.features

    @property
    def embedding_shapes(self) -> Shapes:
        return {name: tuple(each.shape) for name, each in self.template.trainable.items()}

    def initialize(self, rng: Rng) -> Floats:
        """The embedding starts as its constructor leaves it, and the head as Conv4's."""
        weights = np.zeros(self.parameters, np.float32)
        views = self.tensors(weights)
        for name, parameter in self.embedding(int(rng.integers(2**62))).trainable.items():
            views[name][...] = parameter.numpy(force=True)
        draw_glorot(rng, views["head.weight"])
        return weights


@dataclass(frozen=True)
class CustomModel(ModuleModel):
    name = CUSTOM
    about = "embeds with your `nn.Module`"

    plugin: Plugin = field(kw_only=True)

    @property
    def label(self) -> str:
        return self.plugin.name

    def build(self) -> "nn.Module":
        from torch import nn

        return self.plugin.build(nn.Module, channels=self.channels, image_size=self.image_size)

    def blamed(self) -> AbstractContextManager[None]:
        return self.plugin.blamed()


@lru_cache(8)
def _template(model: ModuleModel) -> "Embedding":
    return model.embedding(0).probed()
