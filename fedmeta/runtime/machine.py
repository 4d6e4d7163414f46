"""What a runtime offers an experiment, and what it needs from one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from flwr.clientapp import ClientApp

from fedmeta.attacks.triggers.planted import AttackStore
from fedmeta.config.schema import Config
from fedmeta.core.progress import Advance, Progress
from fedmeta.core.workers import Workers
from fedmeta.evaluation.evaluator import Evaluator
from fedmeta.learning.engine import Engine
from fedmeta.models.base import Model
from fedmeta.runtime.grids import SimulationGrid

Stores = Mapping[tuple[int, int], AttackStore]  # each attacker's progress, by round and client


class Workload(Protocol):
    """An experiment, as far as a runtime knows it. It can be sent to a Ray worker."""

    @property
    def config(self) -> Config: ...

    @property
    def model(self) -> Model: ...

    def evaluator(
        self, engine: Engine, workers: Workers, *, cache: bool = True, device: str = "cpu"
    ) -> Evaluator: ...


# Makes the ClientApp of a workload's clients, in the process where they are to run.
ClientFactory = Callable[[Any, Stores, Engine, Workers, Advance], ClientApp]


@dataclass
class Machine(ABC):
    """A warm engine for one experiment, on some workers."""

    workers: int
    cores: int
    cores_per_client: int
    step_seconds: float
    device: str  # a GPU gives other bits, which the caches keep apart

    @abstractmethod
    def grid(
        self, experiment: Workload, clients: ClientFactory, stores: Stores, advance: Advance
    ) -> AbstractContextManager[SimulationGrid]:
        """Return a Grid of the experiment's clients."""

    @abstractmethod
    def evaluator(self, experiment: Workload) -> Evaluator: ...


class Cluster(Protocol):
    """Workers that any number of experiments can share."""

    @property
    def workers(self) -> int: ...

    def machine(self, experiment: Workload, progress: Progress) -> Machine: ...
