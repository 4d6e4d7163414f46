"""Steps on a loss of features, with the loss and the optimiser on the device."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from fedmeta.learning.accel.batched.graphs import replayable
from fedmeta.learning.accel.batched.learners import Learners, stacked
from fedmeta.learning.accel.batched.network import embed, lane_bytes, parts_of
from fedmeta.learning.accel.targets import Targets
from fedmeta.learning.optimizers import (
    EPSILON,
    MUON_BETA2,
    MUON_MOMENTUM,
    MUON_VECTOR_RATE,
    orthogonalised,
)
from fedmeta.models.conv4 import BLOCKS, FILTERS, Conv4

_EMBEDDING = 3 * BLOCKS  # tensors


class AdamStack:
    """Lanes that each take one step on their own batch, whenever `step` is called."""

    moments = 1  # for each weight

    def __init__(self, model: Conv4, device: str, lanes: int, batch: int) -> None:
        zeros = partial(torch.zeros, lanes, dtype=torch.float32, device=device)
        self._model, self._device = model, device
        self.buffers = [
            zeros(batch, *size) for size in (model.image_shape, (model.features,), (batch,))
        ]
        self.buffers.append(numbers := zeros(3))
        state = zeros(model.parameters), zeros(self.moments * model.parameters), zeros(1)
        self.learners = Learners(*state, numbers[:, 2:])
        self.bytes = lanes * lane_bytes(model, batch)
        self.step = replayable(self._descend, device)

    def train(
        self, learners: Learners, targets: Sequence[Targets], proceed: Callable[[], None]
    ) -> None:
        """Train `learners` in place, in the first lanes."""
        lanes = len(targets)
        ours = self.learners.lanes(0, lanes)
        ours.assign(learners)
        uploaded = [stacked(each, self._device) for each in zip(*targets, strict=True)]
        for step in range(len(targets[0].images)):
            proceed()
            for buffer, values in zip(self.buffers, uploaded, strict=True):
                buffer[:lanes].copy_(values[:, step])
            self.step()
        learners.assign(ours)

    def _descend(self) -> None:
        self.learners.descend(self._model, self._loss, _EMBEDDING)

    def _loss(self, parts: list[Tensor]) -> Tensor:
        images, wanted, peers, numbers = self.buffers
        count, (copies, scale, _) = images.shape[1], numbers[:, :, None, None].unbind(1)
        unit = functional.normalize(embed(self._model, parts, images, count), dim=2)
        itself = torch.eye(count, dtype=torch.bool, device=images.device)
        logits = (scale * (unit @ unit.mT)).masked_fill(itself, -math.inf)
        matching = -(peers * logits.log_softmax(2).masked_fill(itself, 0)).sum()
        return (matching + (copies * (unit - wanted).square()).sum()) / count


class MuonStack(AdamStack):
    """Its moments are the velocity and then the squares."""

    moments = 2

    def _descend(self) -> None:
        model, (weights, moments, steps, rates) = self._model, self.learners
        own = parts_of(model, weights)[:_EMBEDDING]
        parts = [part.detach().requires_grad_() for part in own]
        gradients = torch.autograd.grad(self._loss(parts), parts)
        velocities, squares = (parts_of(model, half) for half in moments.chunk(2, dim=1))
        correction = -torch.expm1(steps.add_(1) * math.log(MUON_BETA2))
        for index, (part, gradient) in enumerate(zip(own, gradients, strict=True)):
            velocity = velocities[index].lerp_(gradient, 1 - MUON_MOMENTUM)
            direction = gradient.lerp(velocity, MUON_MOMENTUM)
            if index % 3:
                square = squares[index].lerp_(gradient.square(), 1 - MUON_BETA2)
                step = MUON_VECTOR_RATE * direction / ((square / correction).sqrt() + EPSILON)
            else:  # the order of a matrix's rows or columns makes no difference
                step = orthogonalised(direction.view(len(part), -1, FILTERS)).flatten(1)
            part.addcmul_(step, rates, value=-1)
