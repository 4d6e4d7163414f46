"""Adapters that train nothing, and predict as their algorithms do."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from fedmeta.adapters.base import Adapter
from fedmeta.adapters.predictors import (
    Predictor,
    distance_to_class_means,
    fixed_head,
    scaled_attention,
)
from fedmeta.core.arrays import Floats, Rng
from fedmeta.core.settings import positive, setting
from fedmeta.data.episodes import Examples
from fedmeta.learning.algorithms.base import Trainer
from fedmeta.learning.engines.base import Engine
from fedmeta.models.base import Model


class ClassMeans(Adapter):
    name = "class_means"
    about = "chooses the class whose mean is nearest by cosine, with no training"


class Prototypes(Adapter):
    name = "prototypes"
    about = "chooses the nearest class mean, with no training"

    def adapt(self, engine: Engine, weights: Floats, support: Examples, rng: Rng) -> Predictor:
        return Predictor(engine, weights, support, distance_to_class_means)


@dataclass
class Attention(Adapter):
    name = "attention"
    about = "attends to the support set by cosine, with no training"

    scale: float = setting(10.0, "What the cosines are multiplied by.", positive(80))

    def adapt(self, engine: Engine, weights: Floats, support: Examples, rng: Rng) -> Predictor:
        return Predictor(engine, weights, support, partial(scaled_attention, self.scale))


class FixedHead(Adapter):
    name = "fixed_head"
    about = "uses the supervised head as it is, and matches class means for unseen classes"

    def adapt(self, engine: Engine, weights: Floats, support: Examples, rng: Rng) -> Predictor:
        return Predictor(engine, weights, support, fixed_head)

    @classmethod
    def problems(cls, model: type[Model], algorithm: type[Trainer]) -> Iterator[str]:
        if not algorithm.global_labels:
            yield "The adapter fixed_head needs a head of all classes, from algorithm=supervised."
