"""Many learners as the rows of a few tensors, and Adam on all of them at once."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedmeta.learning.accel.batched.network import parts_of
from fedmeta.learning.optimizers import ADAM_BETA2, EPSILON
from fedmeta.learning.state import Learner
from fedmeta.models.conv4 import Conv4


def stacked(arrays: Sequence[NDArray[Any]], device: str) -> Tensor:
    """Send arrays of one shape to the device in one transfer, as float32."""
    return torch.from_numpy(np.stack(arrays, dtype=np.float32)).to(device)


class Learners(NamedTuple):
    weights: Tensor  # (lane, parameter)
    moments: Tensor
    steps: Tensor  # (lane, 1); on the device, since a CUDA graph would freeze a Python number
    rates: Tensor

    @classmethod
    def of(cls, learners: Sequence[Learner], rates: Sequence[float], device: str) -> "Learners":
        return cls(
            stacked([each.weights for each in learners], device),
            stacked([each.moment for each in learners], device),
            stacked([np.array([each.steps]) for each in learners], device),
            stacked([np.array([rate]) for rate in rates], device),
        )

    @classmethod
    def joined(cls, groups: Sequence["Learners"]) -> "Learners":
        return cls(*(torch.cat(tensors) for tensors in zip(*groups, strict=True)))

    def lanes(self, start: int, stop: int) -> "Learners":
        return Learners(*(tensor[start:stop] for tensor in self))

    def assign(self, other: "Learners") -> None:
        for ours, theirs in zip(self, other, strict=True):
            ours.copy_(theirs)

    def descend(
        self, model: Conv4, loss: Callable[[list[Tensor]], Tensor], tensors: int | None = None
    ) -> None:
        """Take an Adam step on a `loss` of the model's first `tensors` tensors, or of all."""
        parts = [part.detach().requires_grad_() for part in parts_of(model, self.weights)[:tensors]]
        gradient = torch.cat(torch.autograd.grad(loss(parts), parts), dim=1)
        weights, moments = (each[:, : gradient.shape[1]] for each in (self.weights, self.moments))
        moments.mul_(ADAM_BETA2).addcmul_(gradient, gradient, value=1 - ADAM_BETA2)
        # 1 - beta2^steps, in a form that keeps its digits in float32.
        correction = -torch.expm1(self.steps.add_(1) * math.log(ADAM_BETA2))
        size = (moments / correction).sqrt_().add_(EPSILON)
        weights.addcmul_(gradient.div_(size), self.rates, value=-1)
