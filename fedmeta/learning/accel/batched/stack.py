"""The supervised step on buffers that never move, and inner loops made of it."""

from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from fedmeta.core.arrays import Indices
from fedmeta.learning.accel.base import LANES
from fedmeta.learning.accel.batched.graphs import replayable
from fedmeta.learning.accel.batched.learners import Learners
from fedmeta.learning.accel.batched.network import lane_bytes, supervised_loss
from fedmeta.models.conv4 import Conv4

Built = TypeVar("Built")

_HOST_BATCH_BYTES = 2**30
_KEPT_BATCHES = 4  # in all stacks together
_KEPT_SHARE = 0.5  # of a GPU's free memory

# A graph has one shape. With these few widths, under a fifth of the lanes are ever idle.
_WIDTHS = [n for n in range(1, LANES + 1) if n % 2 ** max(n.bit_length() - 3, 0) == 0]
# An upload waits for the device, so this is also the most steps that can be queued there.
_STEPS_PER_UPLOAD = 50


class Stack:
    """Lanes that each take one Adam step on their own mini-batch, whenever `step` is called."""

    def __init__(self, model: Conv4, device: str, lanes: int, batch: int) -> None:
        zeros = partial(torch.zeros, dtype=torch.float32, device=device)
        sizes = model.parameters, model.parameters, 1, 1
        self.learners = Learners(*(zeros(lanes, size) for size in sizes))
        self.images = zeros(lanes, batch, *model.image_shape)
        self.labels = zeros(lanes, batch, dtype=torch.int64)
        self.bytes = lanes * lane_bytes(model, batch)
        loss = partial(supervised_loss, model, images=self.images, labels=self.labels)
        self.step = replayable(partial(self.learners.descend, model, loss), device)

    def train(
        self,
        learners: Learners,
        images: Tensor,
        labels: Indices,
        batches: Indices,
        proceed: Callable[[], None],
    ) -> None:
        """Run `inner_loops` in the first lanes. Nobody reads what the others compute."""
        lanes, examples = labels.shape
        ours, pool = self.learners.lanes(0, lanes), images.flatten(0, 1)
        x, y = self.images[:lanes].flatten(0, 1), self.labels[:lanes].flatten()
        ours.assign(learners)
        for start in range(0, batches.shape[1], _STEPS_PER_UPLOAD):
            some = batches[:, start : start + _STEPS_PER_UPLOAD].transpose(1, 0, 2)
            rows = (some + examples * np.arange(lanes)[:, None]).reshape(len(some), -1)
            plan = np.ascontiguousarray(np.stack([rows, labels.ravel()[rows]], axis=1))
            for chosen, answers in torch.from_numpy(plan).to(images.device):
                proceed()
                torch.index_select(pool, 0, chosen, out=x)
                y.copy_(answers)
                self.step()
        learners.assign(ours)


# For the whole process, so that the bound holds and a sweep's runs share their graphs.
_kept: dict[Hashable, Any] = {}


def stack_for(
    kind: Callable[[Conv4, str, int, int], Built], model: Conv4, device: str, lanes: int, batch: int
) -> Built:
    """Return a stack of that kind with at least so many lanes."""
    width = min(width for width in _WIDTHS if width >= lanes)
    if (key := (kind, model, device, width, batch)) not in _kept:
        held = sum(stack.bytes for stack in _kept.values())
        if held + width * lane_bytes(model, batch) > _KEPT_BATCHES * batch_bytes(device):
            # All together: freeing one graph can free a cuBLAS workspace that the others use.
            _kept.clear()
        try:
            _kept[key] = kind(*key[1:])
        except BaseException:
            _kept.clear()  # a failed capture frees its graph too
            raise
    return cast(Built, _kept[key])


@cache
def batch_bytes(device: str) -> int:
    """Return the memory that one batch may take. Other workers may hold part of the card."""
    if torch.device(device).type != "cuda":
        return _HOST_BATCH_BYTES
    return int(torch.cuda.mem_get_info(device)[0] * _KEPT_SHARE / _KEPT_BATCHES)


def room(model: Conv4, device: str, images: int) -> int:
    """Return the most lanes that a batch may have, with so many images in each."""
    fitting = max(batch_bytes(device) // lane_bytes(model, images), 1)
    return max(width for width in _WIDTHS if width <= fitting)


def inner_loops(
    model: Conv4,
    learners: Learners,
    images: Tensor,
    labels: Indices,
    batches: Indices,
    proceed: Callable[[], None],
) -> None:
    """Train `learners` in place, each on its own support set.

    `images` and `labels` are (lane, example, ...), and `batches` (lane, step, batch) index each
    lane's examples. `proceed` is called before each step, and may raise.
    """
    count, batch, device = len(batches), batches.shape[2], images.device.type
    most = room(model, device, batch)
    for first in range(0, count, most):
        end = min(first + most, count)
        task = images[first:end], labels[first:end], batches[first:end]
        stack_for(Stack, model, device, end - first, batch).train(
            learners.lanes(first, end), *task, proceed
        )
