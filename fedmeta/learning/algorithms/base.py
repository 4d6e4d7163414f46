"""What an algorithm declares, and the loop over a round's meta-batches that all of them share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from fedmeta.core.arrays import Rng
from fedmeta.core.components import Component, Registry
from fedmeta.core.workers import Workers
from fedmeta.data.episodes import CleanEpisodes, Episodes, LabelledDraws, Sampler
from fedmeta.data.settings import DataSettings
from fedmeta.learning.engines.base import Engine, ResidentEngine
from fedmeta.learning.state import MetaBatch, ReptileConfig, ReptileState, meta_batches
from fedmeta.models.base import Model

if TYPE_CHECKING:  # the batched engine's check imports this with only NumPy and PyTorch
    from fedmeta.data.split import ClientData


@dataclass(frozen=True)
class LocalTraining:
    """What one client trains with in one round."""

    engine: Engine
    workers: Workers
    settings: ReptileConfig
    sample: Sampler  # draws an episode
    episode_rng: Callable[[int], Rng]  # of the episode's number
    final_outer_rate: float | None = None  # reached in the last meta-batch; None: no decay


class Trainer(Component, ABC):
    """A choice of `algorithm=`: what a client does with each meta-batch."""

    adapter: ClassVar[str] = "finetune"  # how its model meets a new task
    global_labels: ClassVar[bool] = False  # its head has an output for every client's classes
    needs_autograd: ClassVar[bool] = False  # only the reference engine can run it
    on_device: ClassVar[bool] = False  # a `ResidentEngine` can run its whole round

    @abstractmethod
    def step(self, state: ReptileState, batch: MetaBatch, local: LocalTraining) -> None:
        """Update `state.weights` in place from one meta-batch."""

    def train(self, state: ReptileState, local: LocalTraining) -> Iterator[int]:
        """Train `state` in place. Whenever it is up to date, yield the episodes that it gained."""
        engine, settings, sample = local.engine, local.settings, local.sample
        batches = meta_batches(settings, local.episode_rng, state.episodes, local.final_outer_rate)
        if self.on_device and isinstance(engine, ResidentEngine) and isinstance(sample, Episodes):
            training = engine.meta_train(state, settings, sample, batches)
            # On a worker, where a stop can reach it.
            while gained := next(local.workers.map(lambda each: next(each, 0), [training])):
                yield gained
            return
        for batch in batches:
            self.step(state, batch, local)
            state.episodes += len(batch.rngs)
            yield len(batch.rngs)

    def sampler(self, data: "ClientData", model: Model, shots: int, batch_size: int) -> Sampler:
        """Return what draws an honest client's episodes."""
        if self.global_labels:
            return LabelledDraws(data.training, data.labels, model.ways * shots)
        return CleanEpisodes(data.training, model.ways, shots, data.rotations)

    def episodes_in_memory(self) -> int:
        """Return how many passes over a whole episode are held at once. Mini-batches count 0."""
        return 0

    @classmethod
    def problems(cls, shots: int, data: DataSettings, generated: bool) -> Iterable[str]:
        """Yield a message for each way in which the task or the data does not suit this."""
        return ()


ALGORITHMS: Registry[Trainer] = Registry(Trainer)
