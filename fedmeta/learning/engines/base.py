"""The interface behind which inner loops run."""

from collections.abc import Callable, Iterable, Iterator
from typing import Protocol, runtime_checkable

from fedmeta.core.arrays import Floats, Indices, Pixels
from fedmeta.core.workers import raise_if_stopped
from fedmeta.data.episodes import Episodes
from fedmeta.learning.state import Learner, MetaBatch, ReptileConfig, ReptileState
from fedmeta.models.base import Model

# The most episodes that the batched engine trains at once. Each has a lane of the batch.
LANES = 64

STEPS_PER_TURN = 10

# From a batch's features to a loss's gradient by them. It must not call the engine.
FeatureGradient = Callable[[Floats], Floats]


class Engine(Protocol):
    """Trains and applies one model. Any number of threads may call an engine at once.

    Images are float32 of shape (count, *model.image_shape). Drawings have ink 1 and paper 0.
    """

    @property
    def model(self) -> Model: ...

    @property
    def precision(self) -> str: ...

    def fit(
        self, learner: Learner, images: Floats, labels: Indices, batches: Indices, rate: float
    ) -> None:
        """Take an Adam step on the cross-entropy of each row of `batches`, which index `images`."""

    def fit_embedding(
        self, learner: Learner, images: Floats, gradient: FeatureGradient, rate: float
    ) -> None:
        """Take one Adam step on a loss of the features of `images`. The head stays as it is."""

    def gradient(self, weights: Floats, images: Floats, gradient: FeatureGradient) -> Floats:
        """Differentiate a loss of the features of `images` by the weights. The head's part is 0."""

    def embed(self, weights: Floats, images: Floats, support: int) -> Floats:
        """Return (count, features), normalising by the statistics of the first `support` images."""


@runtime_checkable
class ResidentEngine(Protocol):
    """An engine that keeps a client's data and state on its device for a whole round."""

    def meta_train(
        self,
        state: ReptileState,
        settings: ReptileConfig,
        episodes: Episodes,
        batches: Iterable[MetaBatch],
    ) -> Iterator[int]:
        """Run Reptile on the meta-batches, yielding as `Trainer.train` does."""


def turns(batches: Indices) -> Iterator[Indices]:
    """Cut an inner loop into short runs, between which a worker can stop or change task."""
    for start in range(0, len(batches), STEPS_PER_TURN):
        raise_if_stopped()
        yield batches[start : start + STEPS_PER_TURN]


def check_shapes(model: Model, images: Floats | Pixels, *vectors: Floats) -> None:
    """The tuned engines check no bounds, so they call this and `check_numbers` first."""
    if images.shape[1:] != model.image_shape:
        raise ValueError(f"an image has shape {model.image_shape}, not {images.shape[1:]}")
    if any(vector.shape != (model.parameters,) for vector in vectors):
        raise ValueError("the weights or Adam's moment do not have the model's size")


def check_numbers(model: Model, labels: Indices, chosen: Indices, images: int) -> None:
    for name, numbers, limit in (("label", labels, model.outputs), ("image", chosen, images)):
        if numbers.min() < 0 or numbers.max() >= limit:
            raise ValueError(f"each {name} must be from 0 to {limit - 1}")
