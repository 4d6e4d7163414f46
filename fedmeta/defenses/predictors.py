"""Adapted models, and the rules by which they score a query."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fedmeta.arrays import Floats, Indices
from fedmeta.data.episodes import Examples
from fedmeta.learning.engine import Engine
from fedmeta.learning.matching import attention, cosines
from fedmeta.learning.prototypes import class_means, one_hot, prototype_logits

Rule = Callable[["Predictor", Floats, Floats], Floats]  # of the queries' and support's features


@dataclass(frozen=True)
class Predictor:
    engine: Engine
    weights: Floats
    support: Examples
    rule: Rule

    def scores(self, queries: Floats, *, transductive: bool = False) -> Floats:
        """Return (queries, ways).

        Normalisation uses the support set's statistics, so no query affects another's answer.
        If `transductive`, it uses those of the support set and the queries together.
        """
        images, known = np.concatenate([self.support.images, queries]), len(self.support.images)
        features = self.engine.embed(self.weights, images, len(images) if transductive else known)
        return self.rule(self, features[known:], features[:known])

    def predict(self, queries: Floats, *, transductive: bool = False) -> Indices:
        labels: Indices = self.scores(queries, transductive=transductive).argmax(axis=1)
        return labels


def linear_head(predictor: Predictor, queries: Floats, support: Floats) -> Floats:
    tensors = predictor.engine.model.tensors(predictor.weights)
    return queries @ tensors["head.weight"].T + tensors["head.bias"]


def attention_to_support(predictor: Predictor, queries: Floats, support: Floats) -> Floats:
    return attention(queries, support) @ one_hot(predictor.support.labels)


def cosine_to_class_means(predictor: Predictor, queries: Floats, support: Floats) -> Floats:
    return cosines(queries, class_means(support, predictor.support.labels))


def distance_to_class_means(predictor: Predictor, queries: Floats, support: Floats) -> Floats:
    return prototype_logits(queries, class_means(support, predictor.support.labels))
