"""The base of adapters that train a network of their own, once for each client."""

from fedmeta.adapters.base import Adapter
from fedmeta.adapters.predictors import Classifier
from fedmeta.core.arrays import Floats, Rng
from fedmeta.core.errors import ConfigError
from fedmeta.data.episodes import Examples
from fedmeta.learning.choice import blank_engine
from fedmeta.learning.engines.base import Engine
from fedmeta.models.base import Model

RANDOM, PRETRAINED = "random", "pretrained"


class Retraining(Adapter):
    """Its network has nothing loaded and nothing frozen, unless a setting asks for that."""

    keep: float  # the share of the shared weights in its start
    start: str

    def student(self, engine: Engine) -> Engine:
        """Return the engine that computes this adapter's own network."""
        return blank_engine(engine) if self._is_fresh else engine

    def first_weights(self, model: Model, rng: Rng, shared: Floats | None = None) -> Floats:
        """Return the weights that training starts from. `model` is the student's."""
        own = model.start(rng) if self.start == PRETRAINED else model.initialize(rng)
        if shared is None or not self.keep:
            return own
        return self.keep * shared + (1 - self.keep) * own

    def adapt(self, engine: Engine, weights: Floats, support: Examples, rng: Rng) -> Classifier:
        return super().adapt(self.student(engine), weights, support, rng)

    def unpacked(self, model: Model, prepared: Floats) -> tuple[Model, Floats]:
        return model.blank if self._is_fresh else model, prepared

    def check(self, model: Model) -> None:
        if self.start == PRETRAINED and not model.is_pretrained:
            raise ConfigError(
                "The sanitizer's start=pretrained needs pretrained weights. Give them with init=, "
                "or load them in the model's constructor."
            )

    @property
    def _is_fresh(self) -> bool:
        return self.start == RANDOM and not self.keep
