"""Federated averaging (McMahan and others, 2017)."""

import numpy as np

from fedmeta.adapters.sanitizer import Sanitizer
from fedmeta.federation.defenses.base import Aggregator, Decision, Updates


class WeightedMean(Aggregator):
    name = "none"
    about = "averages the updates, weighted by their example counts"

    def aggregate(self, updates: Updates) -> Decision:
        """Return sum_k (n_k / n) * delta_k."""
        total, term = np.zeros((2, len(updates.weights)))
        for examples, change in zip(updates.examples, updates.changes, strict=True):
            total += np.multiply(np.float64(examples), change, out=term)
        return Decision(total / sum(updates.examples))


class SanitizeLocally(WeightedMean):
    name = "sanitize"
    about = "averages too, and a comparison then judges the clients' sanitized models"
    adapter = Sanitizer.name
