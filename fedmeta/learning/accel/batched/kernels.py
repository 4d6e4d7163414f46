"""Kernels whose calls, from any number of threads, are computed together.

Every input is checked on its caller's thread. In a batch, one caller's mistake would fail all the
others, and on a GPU a bad index ends every later computation of the process.
"""

import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from fedmeta.core.arrays import Floats, Indices
from fedmeta.core.errors import DeviceError, printable
from fedmeta.data.episodes import Episodes
from fedmeta.learning.accel.base import Kernels, check_numbers, check_shapes
from fedmeta.learning.accel.batched import network
from fedmeta.learning.accel.batched.batcher import Batcher, Item, Serve, Value
from fedmeta.learning.accel.batched.embedding import AdamStack, MuonStack
from fedmeta.learning.accel.batched.learners import Learners, stacked
from fedmeta.learning.accel.batched.residents import PlannedBatch, Resident, train_meta_batches
from fedmeta.learning.accel.batched.stack import batch_bytes, inner_loops, room, stack_for
from fedmeta.learning.accel.targets import Targets
from fedmeta.learning.state import Learner, MetaBatch, ReptileConfig, ReptileState
from fedmeta.models.conv4 import Conv4

_WRITE_BACK_SECONDS = 1.0

# One for the process, which may have only one capture of a CUDA graph under way.
_batcher = Batcher()

Proceed = Callable[[], None]
Trained = tuple[Floats, Floats]  # a learner's new weights and moment


class _Fit(NamedTuple):
    learner: Learner
    rate: float
    images: Floats
    labels: Indices
    batches: Indices


class _FitEmbedding(NamedTuple):
    learner: Learner
    kind: type[AdamStack]
    targets: Targets


class _Gradient(NamedTuple):
    weights: Floats
    images: Floats
    gradient: Floats  # by the features


class _Embed(NamedTuple):
    weights: Floats
    images: Floats
    support: int


class BatchedKernels(Kernels):
    """`meanwhile` is called on a caller's thread while it waits, and may raise to stop it."""

    def __init__(self, model: Conv4, device: str, meanwhile: Proceed = lambda: None) -> None:
        if not model.features:
            raise ValueError(f"pooling leaves nothing of images of side {model.image_size}")
        self.model, self.device, self._meanwhile = model, device, meanwhile
        batch_bytes(device)  # asked now, so that no caller's thread does so during a capture

    def meta_train(
        self,
        state: ReptileState,
        settings: ReptileConfig,
        episodes: Episodes,
        batches: Iterable[MetaBatch],
    ) -> Iterator[int]:
        """Yield about once a second, since updating `state` makes the device wait for the host."""
        client = Resident(state, settings, episodes, self.device)
        check_shapes(
            self.model, client.pixels, state.weights, *(slot.moment for slot in state.slots)
        )
        sizes, written = [], time.monotonic()
        for batch in batches:
            support, rows = client.plan(batch)
            check_numbers(self.model, support[2], support[0], len(client.pixels))
            sizes.append(len(rows))
            last = state.episodes + sum(sizes) == settings.episodes
            due = last or time.monotonic() - written >= _WRITE_BACK_SECONDS
            job = PlannedBatch(client, support, rows, batch.beta, due)
            shape = support.shape[2], rows.shape[1:]
            self._call(self._meta_train, job, shape, settings.batch_size, lanes=len(rows))
            for slot in state.slots[: len(rows)]:
                slot.steps += settings.inner_steps
            if due:
                state.episodes += sum(sizes)
                yield sum(sizes)
                sizes, written = [], time.monotonic()

    def fit(
        self, learner: Learner, images: Floats, labels: Indices, batches: Indices, rate: float
    ) -> None:
        check_shapes(self.model, images, learner.weights, learner.moment)
        if labels.shape != images.shape[:1]:
            raise ValueError(f"{len(images)} images need as many labels, not {labels.shape}")
        check_numbers(self.model, labels, batches, len(images))
        job = _Fit(learner, rate, images, labels.astype(np.int64), batches.astype(np.int64))
        trained = self._call(self._fit, job, (len(images), batches.shape), batches.shape[1])
        learner.weights[:], learner.moment[:] = trained
        learner.steps += len(batches)

    def fit_embedding(self, learner: Learner, targets: Targets, *, muon: bool) -> None:
        kind = MuonStack if muon else AdamStack
        moments = np.array_split(learner.moment, kind.moments)
        check_shapes(self.model, targets.images[0], learner.weights, *moments)
        job, shape = _FitEmbedding(learner, kind, targets), (kind, targets.images.shape)
        trained = self._call(self._fit_embedding, job, shape, targets.images.shape[1])
        learner.weights[:], learner.moment[:] = trained
        learner.steps += len(targets.images)

    def embed_each(self, weights: Floats, batches: Floats) -> Floats:
        return self._embed_in_lanes(weights, batches, batches.shape[1])

    def gradient(self, weights: Floats, images: Floats, by_features: Floats) -> Floats:
        """The forward pass runs again, so that the device holds nothing while a loss is taken."""
        check_shapes(self.model, images, weights)
        shape = len(images), self.model.features
        job = _Gradient(weights, images, np.broadcast_to(by_features, shape))
        return self._call(self._gradient, job, len(images), len(images))

    def embed(self, weights: Floats, images: Floats, support: int) -> Floats:
        return np.asarray(self._embed_in_lanes(weights, images[None], support)[0])

    def _embed_in_lanes(self, weights: Floats, batches: Floats, support: int) -> Floats:
        check_shapes(self.model, batches[0], weights)
        count, parts = batches.shape[1], []
        if not 0 < support <= count:
            raise ValueError(f"{count} images have no support set of {support}")
        for start in range(0, len(batches), most := room(self.model, self.device, count)):
            job = _Embed(weights, batches[start : start + most], support)
            parts.append(self._call(self._embed, job, (count, support), count, len(job.images)))
        return np.concatenate(parts)

    def _call(
        self, serve: Serve[Item, Value], job: Item, shape: Hashable, images: int, lanes: int = 1
    ) -> Value:
        try:
            most = room(self.model, self.device, images)
            return _batcher.call(
                serve, job, shape=shape, lanes=lanes, room=most, meanwhile=self._meanwhile
            )
        except RuntimeError as error:  # all of CUDA's errors, and a lack of memory
            raise DeviceError(
                f"The batched engine failed on {self.device}: {printable(error)} Free the device "
                "and resume, or start a run with engine=cpu."
            ) from error

    # The rest runs on the device's thread, for jobs of one shape.

    def _meta_train(self, jobs: list[PlannedBatch], proceed: Proceed) -> list[None]:
        train_meta_batches(self.model, self.device, jobs, proceed)
        return [None] * len(jobs)

    def _fit(self, jobs: list[_Fit], proceed: Proceed) -> list[Trained]:
        each, rates, images, labels, batches = zip(*jobs, strict=True)
        learners, x = Learners.of(each, rates, self.device), stacked(images, self.device)
        inner_loops(self.model, learners, x, np.stack(labels), np.stack(batches), proceed)
        return _trained(learners)

    def _fit_embedding(self, jobs: list[_FitEmbedding], proceed: Proceed) -> list[Trained]:
        each, (kind, *_), targets = zip(*jobs, strict=True)
        learners, count = (
            Learners.of(each, [0] * len(jobs), self.device),
            targets[0].images.shape[1],
        )
        stack_for(kind, self.model, self.device, len(jobs), count).train(learners, targets, proceed)
        return _trained(learners)

    def _embed(self, jobs: list[_Embed], proceed: Proceed) -> list[Floats]:
        weights, images, (support, *_) = zip(*jobs, strict=True)
        sizes, held = list(map(len, images)), stacked(weights, self.device)
        lanes = torch.cat([row.expand(size, -1) for row, size in zip(held, sizes, strict=True)])
        x = stacked([batch for batches in images for batch in batches], self.device)
        features = network.embed(self.model, network.parts_of(self.model, lanes), x, support)
        return np.split(features.contiguous().numpy(force=True), np.cumsum(sizes[:-1], dtype=int))

    def _gradient(self, jobs: list[_Gradient], proceed: Proceed) -> list[Floats]:
        weights, x, gradients = (stacked(each, self.device) for each in zip(*jobs, strict=True))
        parts = network.parts_of(self.model, weights.requires_grad_())
        features = network.embed(self.model, parts, x, x.shape[1])
        (by_weights,) = torch.autograd.grad(features, weights, gradients)
        return [lane.copy() for lane in by_weights.numpy(force=True)]


def _trained(learners: Learners) -> list[Trained]:
    weights, moments = learners.weights.numpy(force=True), learners.moments.numpy(force=True)
    return list(zip(weights, moments, strict=True))
