"""Adapters that train nothing, and predict as their algorithms do."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from fedmeta.adapters.base import Adapter, Classifier, by_features, nearest_mean
from fedmeta.adapters.local import Support
from fedmeta.core.lazy import Tensor
from fedmeta.core.settings import positive, setting
from fedmeta.learning.algorithms.base import Algorithm
from fedmeta.learning.similarity import attention_logits, cosines, prototype_logits
from fedmeta.models.base import Model

if TYPE_CHECKING:
    from fedmeta.learning.network import Network


class ClassMeans(Adapter):
    name = "class_means"
    about = "chooses the class whose mean is nearest by cosine, with no training"


class Prototypes(Adapter):
    name = "prototypes"
    about = "chooses the nearest class mean, with no training"

    def adapt(self, network: "Network", support: Support) -> Classifier:
        return by_features(network, support, partial(prototype_logits, labels=support.labels))


@dataclass
class Attention(Adapter):
    name = "attention"
    about = "attends to the support set by cosine, with no training"

    scale: float = setting(10.0, "What the cosines are multiplied by.", positive(80))

    def adapt(self, network: "Network", support: Support) -> Classifier:
        def rule(queries: Tensor, known: Tensor) -> Tensor:
            return attention_logits(self.scale * cosines(queries, known), support.labels)

        return by_features(network, support, rule)


class FixedHead(Adapter):
    name = "fixed_head"
    about = "uses the supervised head as it is, and matches class means for unseen classes"

    def adapt(self, network: "Network", support: Support) -> Classifier:
        if not (classes := list(support.classes)):
            return nearest_mean(network, support)
        return by_features(network, support, lambda queries, _: network.head(queries)[:, classes])

    @classmethod
    def config_problems(cls, model: type[Model], algorithm: type[Algorithm]) -> Iterator[str]:
        if not algorithm.global_labels:
            yield "The adapter fixed_head needs a head of all classes, from algorithm=supervised."
