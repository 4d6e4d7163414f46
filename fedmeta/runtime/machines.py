"""Where a simulation's arithmetic is done: in this process, or on a Ray cluster."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from typing import Protocol

from fedmeta.config.schema import Config
from fedmeta.evaluation.evaluator import Evaluator
from fedmeta.experiment.population import AttackStores, Population
from fedmeta.experiment.schedule import Stage
from fedmeta.experiment.setup import Experiment
from fedmeta.extras import require
from fedmeta.learning.engines.base import (
    Engine,
    clients_at_once,
    create_engine,
    device_for,
    engines_for,
    episodes_at_once,
    threads_for,
)
from fedmeta.learning.timing import warm_up
from fedmeta.progress import Advance, Progress
from fedmeta.runtime.grids import LocalGrid, SimulationGrid
from fedmeta.workers import Workers, available_cores


@dataclass
class Machine(ABC):
    """A warm engine for one experiment, on some workers."""

    workers: int
    cores: int
    cores_per_client: int
    step_seconds: float
    on_cpu: bool  # a GPU gives other bits, which the caches must not hold

    @abstractmethod
    def grid(
        self, experiment: Experiment, stage: Stage, stores: AttackStores, advance: Advance
    ) -> AbstractContextManager[SimulationGrid]:
        """Return a Grid of the stage's clients."""

    @abstractmethod
    def evaluator(self, experiment: Experiment) -> Evaluator: ...


class Cluster(Protocol):
    """Workers that any number of experiments can share."""

    @property
    def workers(self) -> int: ...

    def machine(self, experiment: Experiment, progress: Progress) -> Machine: ...


class LocalMachine(Machine):
    def __init__(
        self, config: Config, engine: Engine, device: str, threads: Workers, step_seconds: float
    ) -> None:
        workers = config.workers or available_cores()
        cores = episodes_at_once(config.engine, device, min(workers, available_cores()))
        super().__init__(workers, cores, cores, step_seconds, on_cpu=device == "cpu")
        self._engine, self._threads = engine, threads

    @contextmanager
    def grid(
        self, experiment: Experiment, stage: Stage, stores: AttackStores, advance: Advance
    ) -> Iterator[SimulationGrid]:
        population = Population(experiment, stage, stores, self._engine, self._threads, advance)
        config = experiment.config
        clients = config.federation.clients
        concurrency = clients_at_once(config.engine, self.workers)
        with closing(LocalGrid(population.client_app(), clients, concurrency)) as grid:
            try:
                yield grid
            except BaseException:
                self._threads.stop()
                raise

    def evaluator(self, experiment: Experiment) -> Evaluator:
        return experiment.evaluator(self._engine, self._threads, cache=self.on_cpu)


@contextmanager
def cluster_for(configs: Sequence[Config], progress: Progress) -> Iterator[Cluster | None]:
    """Yield the cluster of jobs with the same runtime, or None if they need none."""
    if not configs or configs[0].runtime.name == "local":
        yield None
        return
    require("ray", "ray", "runtime=ray")
    from fedmeta.runtime.ray.cluster import open_cluster

    with open_cluster(configs, progress) as cluster:
        yield cluster


@contextmanager
def open_machine(
    experiment: Experiment, progress: Progress, shared: Cluster | None = None
) -> Iterator[Machine]:
    config = experiment.config
    with cluster_for([] if shared else [config], progress) as own:
        if cluster := shared or own:
            yield cluster.machine(experiment, progress)
            return
        with progress.task(f"Load the {config.engine} engine", 0):
            is_only = engines_for(config.model.name, config.algorithm.name) == (config.engine,)
            device = device_for(config.engine, gpu=config.engine == "batched" or is_only)
            engine = create_engine(config.engine, experiment.model, device)
            step_seconds = warm_up(engine)
        if config.engine == "batched" and device == "cpu":
            progress.warn("PyTorch sees no GPU. On a CPU, engine=cpu is faster than batched.")
        with Workers(threads_for(config.engine, config.workers or available_cores())) as threads:
            yield LocalMachine(config, engine, device, threads, step_seconds)
