"""What a client does with the shared model. No adapter changes its weights, or sees a trigger."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import field
from enum import Enum, auto
from typing import ClassVar, Self

from fedmeta.adapters.cache import WeightCache
from fedmeta.adapters.predictors import (
    LOGITS_PER_COSINE,
    Classifier,
    Predictor,
    cosine_to_class_means,
)
from fedmeta.core.arrays import Floats, Rng
from fedmeta.core.components import Component, Registry, Section
from fedmeta.core.plugins import CUSTOM
from fedmeta.core.settings import with_fields
from fedmeta.data.episodes import Examples
from fedmeta.data.split import Characters
from fedmeta.learning.algorithms.base import Trainer
from fedmeta.learning.engines.base import Engine
from fedmeta.learning.state import IMAGES_PER_STEP
from fedmeta.models.base import Model

FORWARD_COST = 1 / 3  # of a training pass
_QUERIES = 50  # in an episode, roughly


class Role(Enum):
    BASELINE = auto()  # a published defence
    DEFENCE = auto()  # the defence that the run is about
    CONTROL = auto()  # a client that does without the shared model


class Adapter(Component):
    """`prepare` runs once for a model and a client, and `adapt` runs in each episode.

    Evaluation, `classify` and deployed clients all go through these two. An adapter's settings are
    under `eval.NAME`.
    """

    uses_weights: ClassVar[bool] = True  # False: it is a control, the same for every model
    uses_head: ClassVar[bool] = False  # so an episode may have `task.ways` classes at most
    fine_tunes: ClassVar[bool] = False  # whether a report may call its work fine-tuning
    role: ClassVar[Role | None] = None  # as what a run's verdict discusses it, if at all
    subject: ClassVar[str]  # the words by which the verdict names it
    logits_per_score: ClassVar[float] = LOGITS_PER_COSINE

    @property
    def label(self) -> str:
        """What a run's rows call it."""
        return self.name

    @classmethod
    def configured(cls, evaluation: object) -> Self:
        """Return this adapter with the settings that the `eval` section gives it."""
        return getattr(evaluation, cls.name, None) or cls()

    def prepare(self, engine: Engine, weights: Floats, classes: Characters, rng: Rng) -> Floats:
        """Return the weights that episodes start from. `classes` are the client's own images."""
        return weights

    def prepare_with(
        self, cache: WeightCache, engine: Engine, weights: Floats, classes: Characters, rng: Rng
    ) -> Floats:
        """Prepare likewise, and keep in `cache` any work that is the same for other `weights`."""
        return self.prepare(engine, weights, classes, rng)

    def unpacked(self, model: Model, prepared: Floats) -> tuple[Model, Floats]:
        """Return the variant of `model` that `prepare` made, and its weights."""
        return model, prepared

    def adapt(self, engine: Engine, weights: Floats, support: Examples, rng: Rng) -> Classifier:
        """Return a classifier for the support set's classes, given the prepared `weights`."""
        return Predictor(engine, weights, support, cosine_to_class_means)

    def trace(
        self, engine: Engine, weights: Floats, support: Examples, rng: Rng, stops: Sequence[int]
    ) -> Iterator[Classifier]:
        """Yield the classifier after each of `stops` steps, or with no stops only the final one."""
        yield self.adapt(engine, weights, support, rng)

    @property
    def prepares(self) -> bool:
        return type(self).prepare is not Adapter.prepare

    def preparation_cost(self) -> float:
        """Estimate the work of `prepare`, in standard steps."""
        return 0

    def episode_cost(self, support: int, stops: Sequence[int] = ()) -> float:
        """Estimate the work of an episode with so many support images, in standard steps."""
        return max(len(stops), 1) * (support + _QUERIES) * FORWARD_COST / IMAGES_PER_STEP

    def check(self, model: Model) -> None:
        """Raise `ConfigError` if this model, now that it is built, does not suit the settings."""

    @classmethod
    def problems(cls, model: type[Model], algorithm: type[Trainer]) -> Iterable[str]:
        """Yield a message for each way in which the model or the algorithm does not suit this."""
        return ()


ADAPTERS: Registry[Adapter] = Registry(Adapter)


def kind_of(name: str) -> type[Adapter]:
    """Return the class behind a setting's or a row's name. Any unknown one is a user's."""
    return ADAPTERS.get(name, ADAPTERS[CUSTOM])


def with_adapters(section: type[Section]) -> type[Section]:
    """Make `section` a dataclass with a field for each adapter that is itself a dataclass."""
    kinds = {name: kind for name, kind in ADAPTERS.items() if "__dataclass_fields__" in vars(kind)}
    return with_fields(
        section, {n: (kind, field(default_factory=kind)) for n, kind in kinds.items()}
    )
