"""Federated averaging (McMahan and others, 2017)."""

from fedmeta.adapters.sanitizer import Sanitizer
from fedmeta.federation.defenses.base import Defense


class WeightedMean(Defense):
    name = "none"
    about = "averages the updates, weighted by their example counts"


class SanitizeLocally(WeightedMean):
    name = "sanitize"
    about = "averages too, and a comparison then judges the clients' sanitized models"
    adapter = Sanitizer.name
