"""The `Engine` over the compiled kernels. They check no bounds, so every input is checked here."""

import threading

import numpy as np

from fedmeta.arrays import Floats, Indices
from fedmeta.learning.engines.base import FeatureGradient
from fedmeta.learning.engines.cpu.layers import adam
from fedmeta.learning.engines.cpu.network import backward, descend, forward
from fedmeta.learning.engines.cpu.plan import Scratch, make_plan, make_scratch
from fedmeta.learning.models.conv4 import BLOCKS, Conv4
from fedmeta.learning.state import Learner


class CpuEngine:
    def __init__(self, model: Conv4) -> None:
        if not model.features:
            raise ValueError(f"images of side {model.image_size} are too small to pool four times")
        self.model = model
        self._plan = make_plan(model)
        self._thread = threading.local()

    def fit(
        self, learner: Learner, images: Floats, labels: Indices, batches: Indices, rate: float
    ) -> None:
        self._check(learner, images, labels, batches)
        scratch = self._load(learner.weights, batches.shape[1])
        batches = np.ascontiguousarray(batches, np.int64)
        descend(
            self._plan,
            scratch,
            learner.moment,
            learner.steps,
            self._pixels(images),
            batches,
            labels[batches].astype(np.int64),
            float(rate),
        )
        learner.weights[:] = scratch.weights
        learner.steps += len(batches)

    def fit_embedding(
        self, learner: Learner, images: Floats, gradient: FeatureGradient, rate: float
    ) -> None:
        self._check_learner(learner)
        scratch = self._differentiate(learner.weights, images, gradient)
        learner.steps += 1
        embedding = slice(self.model.offsets[3 * BLOCKS])
        weights, moment = scratch.weights[embedding], learner.moment[embedding]
        adam(weights, moment, scratch.gradient, learner.steps, float(rate))
        learner.weights[:] = scratch.weights

    def gradient(self, weights: Floats, images: Floats, gradient: FeatureGradient) -> Floats:
        whole, embedding = np.zeros_like(weights), slice(self.model.offsets[3 * BLOCKS])
        whole[embedding] = self._differentiate(weights, images, gradient).gradient[embedding]
        return whole

    def embed(self, weights: Floats, images: Floats, support: int) -> Floats:
        count = len(images)
        if not 0 < support <= count:
            raise ValueError(f"the support set must be 1 to {count} of the images, not {support}")
        scratch = self._load(weights, count)
        forward(self._plan, scratch, self._pixels(images), np.arange(count), support)
        return scratch.features[:count].copy()

    def _differentiate(self, weights: Floats, images: Floats, gradient: FeatureGradient) -> Scratch:
        count = len(images)
        scratch = self._load(weights, count)
        forward(self._plan, scratch, self._pixels(images), np.arange(count), count)
        scratch.feature_gradient[:count] = gradient(scratch.features[:count])
        backward(self._plan, scratch, count)
        return scratch

    def _load(self, weights: Floats, images: int) -> Scratch:
        """Return this thread's scratch memory, holding `weights` and with room for `images`."""
        scratch: Scratch | None = getattr(self._thread, "scratch", None)
        if scratch is None or len(scratch.features) < images:
            scratch = self._thread.scratch = make_scratch(self.model, self._plan, images)
        scratch.weights[:] = weights
        return scratch

    def _pixels(self, images: Floats) -> Floats:
        if images.shape[1:] != (shape := self.model.image_shape):
            wanted = ", ".join(map(str, shape))
            raise ValueError(f"images must have shape (count, {wanted}), not {images.shape}")
        return np.ascontiguousarray(images, np.float32).reshape(len(images), -1)

    def _check_learner(self, learner: Learner) -> None:
        if learner.moment.shape != (self.model.parameters,):
            raise ValueError("Adam's moment does not have the model's size")

    def _check(self, learner: Learner, images: Floats, labels: Indices, batches: Indices) -> None:
        self._check_learner(learner)
        if len(labels) != len(images) or labels.min() < 0 or labels.max() >= self.model.outputs:
            raise ValueError(f"each image needs one label from 0 to {self.model.outputs - 1}")
        if batches.min() < 0 or batches.max() >= len(images):
            raise ValueError("a batch names an image that is not there")
