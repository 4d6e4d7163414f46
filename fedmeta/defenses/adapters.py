"""The adapters. Each takes weights and a clean support set, and leaves both as they were."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fedmeta.arrays import Floats, Indices
from fedmeta.config.schema import EvalConfig, FitConfig, SanitizeConfig, ScratchConfig
from fedmeta.data.episodes import Examples, mini_batches
from fedmeta.defenses.predictors import (
    Predictor,
    attention_to_support,
    cosine_to_class_means,
    linear_head,
)
from fedmeta.learning.engine import Engine, Learner, turns

Rng = np.random.Generator
Fit = Callable[[Learner, Floats, Indices, Indices, float], None]  # as `Engine.fit`


def finetune(
    engine: Engine, weights: Floats, support: Examples, rng: Rng, settings: FitConfig
) -> Predictor:
    """Ordinary supervised fine-tuning."""
    tuned = _tune(engine.fit, weights, support, rng, settings)
    return Predictor(engine, tuned, support, linear_head)


def matching(
    engine: Engine, weights: Floats, support: Examples, rng: Rng, settings: FitConfig
) -> Predictor:
    """The thesis's defence: drop the head, and fine-tune the embedding as a matching network."""
    tuned = _tune(engine.fit_matching, weights, support, rng, settings)
    return Predictor(engine, tuned, support, attention_to_support)


def sanitize(
    engine: Engine, weights: Floats, support: Examples, rng: Rng, settings: SanitizeConfig
) -> Predictor:
    """Drown the weights in noise, relearn from shifted support images, and match class means."""
    noisy = settings.keep * weights + (1 - settings.keep) * engine.model.initialize(rng)
    return _relearn(engine, noisy, support, rng, settings)


def scratch(
    engine: Engine, weights: Floats, support: Examples, rng: Rng, settings: ScratchConfig
) -> Predictor:
    """The control that owes nothing to the federation: `sanitize` with none of `weights` kept."""
    return _relearn(engine, engine.model.initialize(rng), support, rng, settings)


def _relearn(
    engine: Engine, weights: Floats, support: Examples, rng: Rng, settings: ScratchConfig
) -> Predictor:
    def fit_shifted(
        learner: Learner, images: Floats, labels: Indices, batches: Indices, rate: float
    ) -> None:
        chosen, in_order = batches.ravel(), np.arange(batches.size).reshape(batches.shape)
        moved = shifted(rng, images[chosen], settings.shift)
        engine.fit(learner, moved, labels[chosen], in_order, rate)

    tuned = _tune(fit_shifted, weights, support, rng, settings)
    return Predictor(engine, tuned, support, cosine_to_class_means)


def _tune(fit: Fit, weights: Floats, support: Examples, rng: Rng, settings: FitConfig) -> Floats:
    learner = Learner.starting_from(weights)
    batches = mini_batches(rng, len(support.labels), settings.steps, settings.batch_size)
    for some in turns(batches):
        fit(learner, support.images, support.labels, some, settings.rate)
    return learner.weights


def shifted(rng: Rng, images: Floats, most: int) -> Floats:
    """Move each image by up to `most` pixels along each axis, filling in with paper."""
    padded = np.pad(images, ((0, 0), (most, most), (most, most)))
    windows = sliding_window_view(padded, images.shape[1:], axis=(1, 2))
    rows, columns = rng.integers(2 * most + 1, size=(2, len(images)))
    moved: Floats = windows[np.arange(len(images)), rows, columns]
    return moved


@dataclass(frozen=True)
class Adapter:
    name: str  # also the key of its settings under `eval`
    adapt: Callable[..., Predictor]
    uses_weights: bool = True
    steps_on_whole_support: bool = False

    def settings(self, config: EvalConfig) -> FitConfig:
        settings: FitConfig = getattr(config, self.name)
        return settings


ADAPTERS = {
    adapter.name: adapter
    for adapter in (
        Adapter("finetune", finetune),
        Adapter("matching", matching, steps_on_whole_support=True),
        Adapter("sanitize", sanitize),
        Adapter("scratch", scratch, uses_weights=False),
    )
}
