"""Steps on a loss of features, with the loss and the optimiser on the device."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from fedmeta.learning import muon
from fedmeta.learning.engines.batched.graphs import replayable
from fedmeta.learning.engines.batched.learners import Learners, stacked
from fedmeta.learning.engines.batched.network import embed, lane_bytes, parts_of
from fedmeta.learning.lessons import Targets
from fedmeta.models.conv4 import BLOCKS, FILTERS, Conv4

_EMBEDDING = 3 * BLOCKS  # tensors


class AdamLessons:
    """Lanes that each take one step on their own lesson, whenever `step` is called."""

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


class MuonLessons(AdamLessons):
    """Its moments are the velocity and then the squares, as in `muon.starting_from`."""

    moments = 2

    def _descend(self) -> None:
        model, (weights, moments, steps, rates) = self._model, self.learners
        own = parts_of(model, weights)[:_EMBEDDING]
        parts = [part.detach().requires_grad_() for part in own]
        gradients = torch.autograd.grad(self._loss(parts), parts)
        velocities, squares = (parts_of(model, half) for half in moments.chunk(2, dim=1))
        correction = -torch.expm1(steps.add_(1) * math.log(muon.BETA2))
        for index, (part, gradient) in enumerate(zip(own, gradients, strict=True)):
            velocity = velocities[index].lerp_(gradient, 1 - muon.MOMENTUM)
            direction = gradient.lerp(velocity, muon.MOMENTUM)
            if index % 3:
                square = squares[index].lerp_(gradient.square(), 1 - muon.BETA2)
                step = muon.VECTOR_RATE * direction / ((square / correction).sqrt() + muon.EPSILON)
            else:  # the order of a matrix's rows or columns makes no difference
                step = orthogonalised(direction.view(len(part), -1, FILTERS)).flatten(1)
            part.addcmul_(step, rates, value=-1)


def orthogonalised(matrices: Tensor) -> Tensor:
    """Do as `muon.orthogonalised` does."""
    rows, columns = matrices.shape[1:]
    if rows > columns:
        return orthogonalised(matrices.mT).mT
    gram = (matrices @ matrices.mT).double()
    size = gram.diagonal(dim1=1, dim2=2).sum(1)[:, None, None] + 1e-30
    identity = torch.eye(rows, dtype=gram.dtype, device=gram.device)
    gram, product = gram / size, identity * size.rsqrt()
    constant, linear, square = muon.NEWTON_SCHULZ
    for _ in range(muon.ITERATIONS):
        factor = torch.baddbmm(constant * identity + linear * gram, gram, gram, alpha=square)
        product, gram = factor @ product, factor @ gram @ factor
    return product.float() @ matrices
