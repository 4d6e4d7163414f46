"""Fine-tuning the embedding as a matching or a prototypical network."""

from dataclasses import dataclass
from functools import partial

from fedmeta.adapters.base import Role
from fedmeta.adapters.predictors import Rule, attention_to_support, distance_to_class_means
from fedmeta.adapters.tuning import Episode, Fit, Tuning
from fedmeta.learning.losses import matching_loss_gradient, prototype_loss_gradient


@dataclass
class Matching(Tuning):
    name = "matching"
    about = "is the thesis's defence: it fine-tunes the embedding as a matching network"
    role = Role.BASELINE
    subject = "A matching network alone"
    whole_support = True

    def begin(self, episode: Episode) -> tuple[Fit, Rule]:
        gradient = partial(matching_loss_gradient, labels=episode.support.labels)
        return episode.fit_features(gradient, self.rate), attention_to_support


@dataclass
class PrototypicalTuning(Tuning):
    name = "prototypical"
    about = "fine-tunes the embedding as a prototypical network"
    whole_support = True

    def begin(self, episode: Episode) -> tuple[Fit, Rule]:
        gradient = partial(prototype_loss_gradient, labels=episode.support.labels)
        return episode.fit_features(gradient, self.rate), distance_to_class_means
