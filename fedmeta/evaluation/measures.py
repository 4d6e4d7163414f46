"""A user's own measure: a number for each episode, whose mean joins a run's rows."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import ClassVar, Self

from fedmeta.adapters.base import Classifier
from fedmeta.adapters.guard import Predictor
from fedmeta.adapters.voters import Voters
from fedmeta.core.errors import ConfigError
from fedmeta.core.lazy import Tensor, torch
from fedmeta.core.plugins import Plugin, label_of
from fedmeta.data.tensors import Batch, as_array
from fedmeta.evaluation.trials import BACKDOOR, MAIN_TASK, META_TEST, Trial
from fedmeta.learning.engine import Engine

_EPISODES = (META_TEST, MAIN_TASK, BACKDOOR)


class Measure(ABC):
    """A figure for every model under every adapter. A new one is made for each episode."""

    episodes: ClassVar[str] = META_TEST  # or "main-task" or "backdoor"

    @abstractmethod
    def score(
        self, classify: Classifier, support: Batch, queries: Mapping[str, Batch]
    ) -> float | Tensor:
        """Return one number for this episode.

        Args:
            classify: The adapted model. It gives logits of shape (count, ways), with no gradient.
            support: The examples that it was adapted on.
            queries: Sets of images with their labels, each named as its built-in measure is.
        """


@dataclass(frozen=True)
class GuardedMeasure:
    """It holds a user's code and not its object, so that it can be sent to a Ray worker."""

    plugin: Plugin
    label: str  # what a run's rows call it
    episodes: str

    @classmethod
    def of(cls, plugin: Plugin) -> Self:
        label, episodes = label_of(plugin.name), type(_made(plugin)).episodes
        if episodes not in _EPISODES:
            known = ", ".join(_EPISODES)
            raise ConfigError(f"{label} has episodes={episodes!r}. Choose from: {known}.")
        return cls(plugin, label, episodes)

    def score(
        self,
        engine: Engine,
        predictor: Predictor | Voters,
        trial: Trial,
        seed: int,
        *,
        transductive: bool,
    ) -> float:
        """Run the measure on copies of the episode's images, with its random draws seeded."""
        support = trial.support.batch(engine.device)
        queries = {name: each.batch(engine.device) for name, each in trial.queries.items()}
        shape = tuple(support.images.shape[1:])

        def classify(images: Tensor) -> Tensor:
            # Left to the model, this mistake would be blamed on the model's or the adapter's code.
            if not (torch.is_tensor(images) and images.shape[1:] == shape and len(images)):
                raise TypeError(f"`classify` takes a tensor of one or more images of shape {shape}")
            logits = predictor.scores(as_array(images), transductive=transductive)
            return torch.tensor(logits, device=engine.device)

        with engine.running(seed, self.plugin):
            value = _made(self.plugin).score(classify, support, queries)
            if isinstance(value, torch.Tensor) and value.numel() == 1:
                value = value.item()
            if not (isinstance(value, Real) and math.isfinite(value)):
                raise TypeError(f"`score` must return one finite number, not {value!r:.60}")
        return float(value)


def _made(plugin: Plugin) -> Measure:
    """Under one seed, so that what a constructor draws is the same in every episode."""
    from fedmeta.models.generator import seeded

    with seeded(0):
        return plugin.build(Measure)
