"""Adapted models, and the rules by which they score a query."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fedmeta.core.arrays import Floats, Indices
from fedmeta.data.episodes import Examples
from fedmeta.learning import losses
from fedmeta.learning.engines.base import Engine

LOGITS_PER_COSINE = 25

Rule = Callable[["Predictor", Floats, Floats], Floats]  # of the queries' and support's features


class Classifier(ABC):
    """What adapting to a support set gives."""

    @abstractmethod
    def scores(self, queries: Floats, *, transductive: bool = False) -> Floats:
        """Return (queries, ways).

        Normalisation uses the support set's statistics, so no query affects another's answer.
        If `transductive`, it uses those of the support set and the queries together.
        """

    def predict(self, queries: Floats, *, transductive: bool = False) -> Indices:
        labels: Indices = self.scores(queries, transductive=transductive).argmax(axis=1)
        return labels


@dataclass(frozen=True)
class Predictor(Classifier):
    engine: Engine
    weights: Floats
    support: Examples
    rule: Rule

    def scores(self, queries: Floats, *, transductive: bool = False) -> Floats:
        images, known = np.concatenate([self.support.images, queries]), len(self.support.images)
        features = self.engine.embed(self.weights, images, len(images) if transductive else known)
        return self.rule(self, features[known:], features[:known])


def linear_head(predictor: Predictor, queries: Floats, support: Floats) -> Floats:
    return _logits(predictor, queries, slice(predictor.support.labels.max() + 1))


def fixed_head(predictor: Predictor, queries: Floats, support: Floats) -> Floats:
    """Choose among the episode's classes. Those that the head has never seen are matched."""
    if classes := predictor.support.classes:
        return _logits(predictor, queries, list(classes))
    return cosine_to_class_means(predictor, queries, support)


def scaled_attention(
    scale: float, predictor: Predictor, queries: Floats, support: Floats
) -> Floats:
    return losses.softmax(scale * losses.cosines(queries, support)) @ losses.one_hot(
        predictor.support.labels
    )


def attention_to_support(predictor: Predictor, queries: Floats, support: Floats) -> Floats:
    return losses.attention(queries, support) @ losses.one_hot(predictor.support.labels)


def cosine_to_class_means(predictor: Predictor, queries: Floats, support: Floats) -> Floats:
    return losses.cosines(queries, losses.class_means(support, predictor.support.labels))


def distance_to_class_means(predictor: Predictor, queries: Floats, support: Floats) -> Floats:
    return losses.prototype_logits(queries, losses.class_means(support, predictor.support.labels))


def _logits(predictor: Predictor, queries: Floats, outputs: slice | list[int]) -> Floats:
    tensors = predictor.engine.model.tensors(predictor.weights)
    logits: Floats = queries @ tensors["head.weight"][outputs].T + tensors["head.bias"][outputs]
    return logits
