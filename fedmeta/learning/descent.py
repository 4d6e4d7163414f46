"""Training by autograd, which serves any module, loss and optimizer."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import nn

from fedmeta.core.workers import raise_if_stopped
from fedmeta.data.tensors import as_tensor
from fedmeta.learning.batches import Pair
from fedmeta.learning.losses import Loss
from fedmeta.learning.optimizers import Optimizer, Slot


class Descent:
    """A training under way. The module and the optimizer's state stay on their device."""

    def __init__(self, module: nn.Module, loss: Loss, optimizer: Optimizer) -> None:
        self._module, self._loss, self._optimizer = module, loss, optimizer
        self._device = str(next(module.parameters()).device)
        self._weights = {n: each for n, each in module.named_parameters() if each.requires_grad}
        self.moments = {
            name: [torch.zeros_like(each) for _ in range(optimizer.moments)]
            for name, each in self._weights.items()
        }
        self.steps = 0
        module.zero_grad()

    def take(self, batches: Iterable[Pair], rates: Iterable[float]) -> None:
        """Take a step on each batch. A parameter that the loss does not reach stays as it is."""
        for (images, targets), rate in zip(batches, rates, strict=True):
            raise_if_stopped()
            images = as_tensor(images) if isinstance(images, np.ndarray) else images
            targets = torch.as_tensor(targets, device=self._device)
            with torch.enable_grad():
                value = self._loss(self._module, images.to(self._device), targets)
                torch.autograd.backward(value, inputs=list(self._weights.values()))
            self.steps += 1
            slots = [
                Slot(each.detach(), each.grad, self.moments[name])
                for name, each in self._weights.items()
                if each.grad is not None
            ]
            self._optimizer.step(slots, self.steps, rate)
            for each in self._weights.values():
                each.grad = None
