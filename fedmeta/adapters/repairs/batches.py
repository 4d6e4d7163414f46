"""A client's lessons as PyTorch meets them: images, and a loss of their features."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedmeta.core.arrays import Rng
from fedmeta.core.workers import raise_if_stopped
from fedmeta.learning.lessons import Lesson
from fedmeta.learning.network import as_tensor

Loss = Callable[[Tensor], Tensor]  # of features. Only its first derivative has a meaning.


@dataclass(frozen=True)
class Batches:
    """Draws all that is random, from the client's generator, so that clients can work at once."""

    lesson: Callable[[Rng], Lesson]
    rng: Rng
    device: str

    def __call__(self) -> tuple[Tensor, Loss]:
        raise_if_stopped()
        images, gradient = self.lesson(self.rng)

        def loss(features: Tensor) -> Tensor:
            return (features * features.new_tensor(gradient(features.numpy(force=True)))).sum()

        return as_tensor(images, self.device), loss

    def uniform(self, shape: torch.Size, most: float) -> Tensor:
        drawn = self.rng.uniform(-most, most, shape).astype(np.float32)
        return torch.tensor(drawn, device=self.device)
