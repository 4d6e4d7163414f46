"""The base of adapters that train on each episode's support set."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import ClassVar

from fedmeta.adapters.base import Adapter
from fedmeta.adapters.predictors import Predictor, Rule
from fedmeta.core.arrays import Floats, Indices, Rng
from fedmeta.core.settings import positive, setting
from fedmeta.data.episodes import Examples, mini_batches
from fedmeta.learning.engines.base import Engine, turns
from fedmeta.learning.state import IMAGES_PER_STEP, Learner
from fedmeta.models.base import Model

Fit = Callable[[Indices], None]  # takes a step for each row of indices into the support set


@dataclass(frozen=True)
class Episode:
    engine: Engine
    learner: Learner
    support: Examples
    rng: Rng

    def fit_features(self, gradient: Callable[..., Floats], rate: float) -> Fit:
        """Return steps on a loss of the whole support set, given `gradient(features, batch)`."""

        def fit(batches: Indices) -> None:
            for batch in batches:
                of_batch = partial(gradient, batch=batch)
                self.engine.fit_embedding(self.learner, self.support.images, of_batch, rate)

        return fit


@dataclass
class Tuning(Adapter, ABC):
    whole_support: ClassVar[bool] = False  # each step embeds all of it, and not just a batch

    steps: int = setting(50, "The training steps in each episode.", (0, 10_000))
    rate: float = setting(0.001, "The learning rate.", positive(10))
    batch_size: int = setting(10, "The support images in a step.", (1, 1000))

    @abstractmethod
    def begin(self, episode: Episode) -> tuple[Fit, Rule]:
        """Return how to take steps, and how to score queries afterwards."""

    def start(self, model: Model, weights: Floats, rng: Rng) -> Floats:
        """Return the weights that an episode's training starts from."""
        return weights

    def adapt(self, engine: Engine, weights: Floats, support: Examples, rng: Rng) -> Predictor:
        return next(self.trace(engine, weights, support, rng, ()))

    def trace(
        self, engine: Engine, weights: Floats, support: Examples, rng: Rng, stops: Sequence[int]
    ) -> Iterator[Predictor]:
        """Each classifier is valid only until the next one is taken."""
        learner = Learner.starting_from(self.start(engine.model, weights, rng))
        fit, rule = self.begin(Episode(engine, learner, support, rng))
        stops = stops or [self.steps]
        batches = mini_batches(rng, len(support.labels), stops[-1], self.batch_size)
        for start, stop in pairwise([0, *stops]):
            for some in turns(batches[start:stop]):
                fit(some)
            yield Predictor(engine, learner.weights, support, rule)

    def episode_cost(self, support: int, stops: Sequence[int] = ()) -> float:
        steps = stops[-1] if stops else self.steps
        images = steps * (support if self.whole_support else self.batch_size)
        return super().episode_cost(support, stops) + images / IMAGES_PER_STEP
