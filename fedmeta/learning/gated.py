"""The attention of Chen, Golubchik and Paolieri (2020), with gates and a scale for each class."""

import numpy as np

from fedmeta.arrays import Floats, Indices
from fedmeta.learning.engines.base import ADAM_BETA2, ADAM_EPSILON
from fedmeta.learning.matching import lengths, softmax, through_normalisation
from fedmeta.learning.prototypes import one_hot


class GatedAttention:
    """softmax_i(beta_l * cos(alpha_l * f(query), f(support_i))), where l is support_i's class.

    The gates alpha start open, and are clipped to [0, 1] after each step.
    """

    def __init__(self, labels: Indices, width: int, scale: float) -> None:
        self._labels, self._members = labels, one_hot(labels)
        ways = self._members.shape[1]
        self.gates = np.ones((ways, width), np.float32)  # alpha
        self.scales = np.full(ways, scale, np.float32)  # beta
        self._moments = [np.zeros_like(self.gates), np.zeros_like(self.scales)]
        self._steps = 0

    def probabilities(self, queries: Floats, support: Floats) -> Floats:
        """Return (queries, classes)."""
        return softmax(self.scales[self._labels] * self._cosines(queries, support)) @ self._members

    def gradients(self, support: Floats, batch: Indices) -> tuple[Floats, Floats, Floats]:
        """Differentiate the mean of -log P(y | x) by `support`, the gates and the scales.

        The queries are `support[batch]`. One attends to itself only if it is alone in its class.
        """
        labels, queries = self._labels, support[batch]
        cosines = self._cosines(queries, support)
        logits = self.scales[labels] * cosines
        accompanied = np.bincount(labels)[labels[batch]] > 1
        logits[accompanied, batch[accompanied]] = -np.inf
        correct = softmax(np.where(labels[batch, None] == labels, logits, -np.inf))
        by_logit = (softmax(logits) - correct) / len(batch)

        gated = self.gates[:, None] * queries  # (class, query, width)
        by_cosine = self._members.T[:, None] * (by_logit * self.scales[labels])
        by_gated = through_normalisation(gated, by_cosine @ (support / lengths(support)))
        by_unit = (by_cosine.transpose(0, 2, 1) @ (gated / lengths(gated))).sum(axis=0)
        by_support = through_normalisation(support, by_unit)
        np.add.at(by_support, batch, (by_gated * self.gates[:, None]).sum(axis=0))
        by_scales = (by_logit * cosines).sum(axis=0) @ self._members
        return by_support, (by_gated * queries).sum(axis=1), by_scales

    def learn(self, support: Floats, batch: Indices, rate: float) -> Floats:
        """Take an Adam step on the gates and scales, and return the gradient by `support`."""
        by_support, *gradients = self.gradients(support, batch)
        self._steps += 1
        parameters = (self.gates, self.scales)
        for values, moment, gradient in zip(parameters, self._moments, gradients, strict=True):
            moment += (1 - ADAM_BETA2) * (gradient**2 - moment)
            size = np.sqrt(moment / (1 - ADAM_BETA2**self._steps)) + ADAM_EPSILON
            values -= rate * gradient / size
        np.clip(self.gates, 0, 1, out=self.gates)
        return by_support

    def _cosines(self, queries: Floats, support: Floats) -> Floats:
        gated = self.gates[:, None] * queries
        by_class = (gated / lengths(gated)) @ (support / lengths(support)).T
        cosines: Floats = by_class[self._labels, :, np.arange(len(support))].T
        return cosines
