"""A Grid and an evaluator that hand their work to the pool."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import ray
from flwr.app import Message

from fedmeta.adapters.prepared import Request
from fedmeta.arrays import Floats
from fedmeta.evaluation.evaluator import Evaluator, Probe, Scores, steps_of
from fedmeta.experiment.population import AttackStores
from fedmeta.experiment.schedule import Stage
from fedmeta.experiment.setup import Experiment
from fedmeta.learning.engines.base import create_engine, episodes_at_once, threads_for
from fedmeta.progress import Advance, Progress, ignore
from fedmeta.runtime.grids import SimulationGrid
from fedmeta.runtime.machines import Machine
from fedmeta.runtime.ray import worker
from fedmeta.runtime.ray.pool import Pool
from fedmeta.runtime.ray.worker import News, Shipped
from fedmeta.workers import Workers

Items = TypeVar("Items", bound=Sequence[Any])

_MOST_CLIENTS_PER_CALL = 32  # bounds what a lost worker costs, and lets fast workers take more


@dataclass(frozen=True)
class _Remote:
    """One experiment's access to the pool."""

    pool: Pool
    shipped: Shipped
    threads: int  # on each worker

    def parts(self, items: Items, most: int) -> list[Items]:
        """Cut `items` so that each worker gets a part, of `most` at most."""
        size = max(min(math.ceil(len(items) / max(len(self.pool.placed), 1)), most), 1)
        parts: list[Any] = [items[start : start + size] for start in range(0, len(items), size)]
        return parts

    def submit(self, task: Callable[..., Any], advance: Advance, *arguments: Any) -> Future[Any]:
        return self.pool.submit(
            lambda: (task, self.shipped, *arguments), lambda news: advance(news.steps)
        )


class RayMachine(Machine):
    def __init__(self, pool: Pool, experiment: Experiment, progress: Progress) -> None:
        self._pool, size, name = pool, pool.placement, experiment.config.engine
        self._remotes: list[tuple[Experiment, _Remote]] = []
        with progress.task(f"Load the {name} engine", 0):
            seconds, device = self._remote(experiment).submit(worker.time_step, ignore).result()
        if size.gpus and device == "cpu":
            why = "engine=cpu uses none" if name == "cpu" else "PyTorch sees none"
            progress.warn(f"The workers hold GPUs but compute on their CPUs: {why}.")
        each = episodes_at_once(name, device, size.cpus)
        super().__init__(size.workers, size.workers * each, each, seconds, on_cpu=device == "cpu")

    @contextmanager
    def grid(
        self, experiment: Experiment, stage: Stage, stores: AttackStores, advance: Advance
    ) -> Iterator[SimulationGrid]:
        clients = experiment.config.federation.clients
        with closing(RayGrid(self._remote(experiment), clients, stage, stores, advance)) as grid:
            yield grid

    def evaluator(self, experiment: Experiment) -> Evaluator:
        # This engine only names the model, and these threads never start.
        engine = create_engine(experiment.config.engine, experiment.model)
        local = experiment.evaluator(engine, Workers(1), cache=self.on_cpu)
        return RayEvaluator(**vars(local), remote=self._remote(experiment))

    def _remote(self, experiment: Experiment) -> _Remote:
        for known, remote in self._remotes:
            if known is experiment:
                return remote
        threads = threads_for(experiment.config.engine, self._pool.placement.cpus)
        remote = _Remote(self._pool, Shipped(ray.put(experiment)), threads)
        self._remotes.append((experiment, remote))
        return remote


class RayGrid(SimulationGrid):
    """Contexts travel with their messages, so any worker can be any client."""

    def __init__(
        self, remote: _Remote, clients: int, stage: Stage, stores: AttackStores, advance: Advance
    ) -> None:
        super().__init__(clients)
        self._remote, self._stage, self._stores, self._advance = remote, stage, stores, advance
        self._calls: set[Future[Any]] = set()

    def dispatch(self, messages: Sequence[Message]) -> list[Future[Message]]:
        replies: list[Future[Message]] = []
        for part in self._remote.parts(messages, _MOST_CLIENTS_PER_CALL):
            own = [Future[Message]() for _ in part]
            call = self._remote.pool.submit(partial(self._arguments, part), self._tell)
            self._calls.add(call)
            call.add_done_callback(partial(self._hand_out, own))
            replies += own
        return replies

    def close(self) -> None:
        for call in list(self._calls):
            call.cancel()

    def _arguments(self, messages: Sequence[Message]) -> tuple[Any, ...]:
        saved = {key: state for key, store in self._stores.items() if (state := store.load())}
        letters = [(each, self.contexts[each.metadata.dst_node_id]) for each in messages]
        return worker.serve, self._remote.shipped, self._stage, saved, letters

    def _tell(self, news: News) -> None:
        self._advance(news.steps)
        for key, state in news.attacks.items():
            self._stores[key].save(state)

    def _hand_out(self, replies: Sequence[Future[Message]], call: Future[Any]) -> None:
        self._calls.discard(call)
        if call.cancelled():
            return
        if error := call.exception():
            for reply in replies:
                reply.set_exception(error)
            return
        for reply, (message, context) in zip(replies, call.result(), strict=True):
            self.contexts[context.node_id] = context
            reply.set_result(message)


@dataclass(frozen=True)
class RayEvaluator(Evaluator):
    """The shelf stays here, so a worker needs no cache."""

    remote: _Remote = field(kw_only=True)

    def prepare(self, requests: Sequence[Request], advance: Advance = ignore) -> list[Floats]:
        missing = [request for request in requests if self.shelf.get(request.key) is None]
        advance(sum(map(steps_of, requests)) - sum(map(steps_of, missing)))
        parts = self.remote.parts(missing, self.remote.threads)
        calls = [self.remote.submit(worker.prepare, advance, part) for part in parts]
        for part, call in zip(parts, calls, strict=True):
            for request, prepared in zip(part, call.result(), strict=True):
                self.shelf[request.key] = prepared.copy()  # out of Ray's shared memory
        return [request.fulfil(self.engine, self.shelf) for request in requests]

    def score_episodes(
        self, starts: Sequence[Floats], probe: Probe, episodes: range, advance: Advance
    ) -> list[list[Scores]]:
        parts = self.remote.parts(episodes, len(episodes))
        calls = [self.remote.submit(worker.score, advance, starts, probe, part) for part in parts]
        return [scores for call in calls for scores in call.result()]
