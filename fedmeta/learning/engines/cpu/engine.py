"""The `Engine` over the compiled kernels. They check no bounds, so every input is checked here."""

import threading
from collections.abc import Sequence
from types import ModuleType

import numpy as np

from fedmeta.core.arrays import Floats, Indices
from fedmeta.learning.engines.base import (
    FeatureGradient,
    check_numbers,
    check_shapes,
)
from fedmeta.learning.engines.cpu import loops, plan
from fedmeta.learning.engines.cpu.bfloat16 import plan as bfloat16_plan
from fedmeta.learning.engines.cpu.layers import adam
from fedmeta.learning.engines.cpu.loops import Scratch
from fedmeta.learning.engines.cpu.muon import make_workspace
from fedmeta.learning.lessons import Lesson, Targets
from fedmeta.learning.precision import BFLOAT16, FLOAT32
from fedmeta.learning.state import Learner
from fedmeta.models.conv4 import BLOCKS, Conv4

_LAYOUTS: dict[str, ModuleType] = {FLOAT32: plan, BFLOAT16: bfloat16_plan}


class CpuEngine:
    def __init__(self, model: Conv4, precision: str = FLOAT32) -> None:
        if not model.features:
            raise ValueError(f"images of side {model.image_size} are too small to pool four times")
        self.model, self.precision = model, precision
        self._layout = _LAYOUTS[precision]
        self._plan = self._layout.make_plan(model)
        self._thread = threading.local()

    def fit(
        self, learner: Learner, images: Floats, labels: Indices, batches: Indices, rate: float
    ) -> None:
        check_shapes(self.model, images, learner.moment)
        if labels.shape != images.shape[:1]:
            raise ValueError(f"{len(images)} images need as many labels, not {labels.shape}")
        check_numbers(self.model, labels, batches, len(images))
        scratch = self._load(learner.weights, batches.shape[1])
        batches = np.ascontiguousarray(batches, np.int64)
        loops.descend(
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
        check_shapes(self.model, images, learner.moment)
        scratch = self._differentiate(learner.weights, images, gradient)
        learner.steps += 1
        embedding = slice(self.model.offsets[3 * BLOCKS])
        weights, moment = scratch.weights[embedding], learner.moment[embedding]
        adam(weights, moment, scratch.gradient, learner.steps, float(rate))
        learner.weights[:] = scratch.weights

    def fit_lessons(
        self, learner: Learner, lessons: Sequence[Lesson], rates: Sequence[float], *, muon: bool
    ) -> None:
        moments = learner.moment.reshape(1 + muon, -1)
        for targets in Targets.of_each_size(self.model, lessons, rates):
            check_shapes(self.model, targets.images[0], *moments)
            steps, count = targets.images.shape[:2]
            scratch = self._load(learner.weights, count)
            pixels = np.ascontiguousarray(targets.images).reshape(steps, count, -1)
            flat = targets._replace(images=pixels)
            workspace = self._thread.workspace
            loops.learn(self._plan, scratch, learner.moment, learner.steps, flat, workspace, muon)
            learner.weights[:] = scratch.weights
            learner.steps += steps

    def gradient(self, weights: Floats, images: Floats, gradient: FeatureGradient) -> Floats:
        whole = self._differentiate(weights, images, gradient).gradient.copy()
        whole[self.model.offsets[3 * BLOCKS] :] = 0
        return whole

    def embed(self, weights: Floats, images: Floats, support: int) -> Floats:
        count = len(images)
        if not 0 < support <= count:
            raise ValueError(f"the support set must be 1 to {count} of the images, not {support}")
        scratch = self._load(weights, count)
        loops.forward(self._plan, scratch, self._pixels(images), np.arange(count), support)
        return scratch.features[:count].copy()

    def embed_each(self, weights: Floats, batches: Floats) -> Floats:
        count, every = batches.shape[1], np.arange(batches.shape[1])
        scratch = self._load(weights, count)
        features = np.empty((len(batches), count, self.model.features), np.float32)
        for out, images in zip(features, batches, strict=True):
            loops.forward(self._plan, scratch, self._pixels(images), every, count)
            out[:] = scratch.features[:count]
        return features

    def _differentiate(self, weights: Floats, images: Floats, gradient: FeatureGradient) -> Scratch:
        count = len(images)
        scratch = self._load(weights, count)
        loops.forward(self._plan, scratch, self._pixels(images), np.arange(count), count)
        scratch.feature_gradient[:count] = gradient(scratch.features[:count])
        loops.backward(self._plan, scratch, count)
        return scratch

    def _load(self, weights: Floats, images: int) -> Scratch:
        """Return this thread's scratch memory, holding `weights` and with room for `images`."""
        scratch: Scratch | None = getattr(self._thread, "scratch", None)
        if scratch is None or len(scratch.features) < images:
            scratch = self._thread.scratch = self._layout.make_scratch(
                self.model, self._plan, images
            )
            self._thread.workspace = make_workspace()
        scratch.weights[:] = weights
        return scratch

    def _pixels(self, images: Floats) -> Floats:
        check_shapes(self.model, images)
        return np.ascontiguousarray(images, np.float32).reshape(len(images), -1)
