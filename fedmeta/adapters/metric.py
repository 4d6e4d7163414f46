"""Fine-tuning the embedding as a matching or a prototypical network."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from fedmeta.adapters.base import Classifier, Role, by_features
from fedmeta.adapters.local import Support
from fedmeta.adapters.tuning import Tuning
from fedmeta.core.lazy import Tensor, functional
from fedmeta.learning.batches import Pair
from fedmeta.learning.losses import Loss
from fedmeta.learning.similarity import attention_logits, cosines, prototype_logits

if TYPE_CHECKING:
    from fedmeta.learning.network import Network


class MetricTuning(Tuning, ABC):
    """In each step some support images are the queries, and are compared with all of them."""

    whole_support = True

    @abstractmethod
    def logits(self, queries: Tensor, known: Tensor, labels: Tensor) -> Tensor:
        """Return (queries, classes), from their features and the support set's."""

    def batches(self, support: Support, rows: Tensor) -> Iterable[Pair]:
        return ((support.images, chosen) for chosen in rows)

    def loss(self, support: Support) -> Loss:
        def loss(network: "Network", images: Tensor, chosen: Tensor) -> Tensor:
            features = network.embed(images)
            logits = self.logits(features[chosen], features, support.labels)
            return functional.cross_entropy(logits, support.labels[chosen])

        return loss

    def classifier(self, network: "Network", support: Support) -> Classifier:
        return by_features(network, support, partial(self.logits, labels=support.labels))


@dataclass
class Matching(MetricTuning):
    name = "matching"
    about = "is the thesis's defence: it fine-tunes the embedding as a matching network"
    report_role = Role.BASELINE
    subject = "A matching network alone"

    def logits(self, queries: Tensor, known: Tensor, labels: Tensor) -> Tensor:
        return attention_logits(cosines(queries, known), labels)


@dataclass
class PrototypicalTuning(MetricTuning):
    name = "prototypical"
    about = "fine-tunes the embedding as a prototypical network"

    def logits(self, queries: Tensor, known: Tensor, labels: Tensor) -> Tensor:
        return prototype_logits(queries, known, labels)
