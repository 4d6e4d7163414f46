"""Measuring one model under one adapter."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fedmeta.adapters.guard import GuardedAdapter, Predictor
from fedmeta.adapters.local import NetworkCache
from fedmeta.adapters.prepared import Preparation
from fedmeta.attacks.triggers.base import Stamp
from fedmeta.core.arrays import Floats, Indices
from fedmeta.core.progress import Advance, ignore
from fedmeta.core.randomness import stream
from fedmeta.core.workers import Workers
from fedmeta.data.split import Characters, Split
from fedmeta.evaluation.intervals import Estimate, estimate, estimate_unbounded
from fedmeta.evaluation.measures import GuardedMeasure
from fedmeta.evaluation.settings import EvalSettings
from fedmeta.evaluation.trials import MAIN_TASK, META_TEST, Trial, Trials
from fedmeta.learning.engine import Engine
from fedmeta.learning.packing import Packed


class Answers(NamedTuple):
    """What an adapted model made of one measure's queries in one episode."""

    labels: Indices
    predictions: Indices
    scores: Floats  # of the predicted classes

    @property
    def share(self) -> float:
        return float(np.mean(self.predictions == self.labels))


Scores = dict[str, Answers | float]  # by measure; a user's has only a number


@dataclass(frozen=True)
class Probe:
    """One series of episodes."""

    kind: str  # META_TEST, MAIN_TASK, or a case of the backdoor
    adapter: GuardedAdapter
    shots: int
    episodes: int
    stops: Sequence[int] = ()  # the steps after which to score; none: the last
    earlier: Mapping[int, Floats] = field(default_factory=dict)  # for the adapter, by rounds back
    measures: Sequence[GuardedMeasure] = ()  # a user's, beside the built-in ones

    def cost(self, ways: int) -> float:
        """Return roughly how many standard steps the episodes are worth."""
        return self.episodes * self.adapter.episode_cost(ways * self.shots, self.stops)


@dataclass(frozen=True)
class Evaluator:
    """Every model and adapter meets the same episodes, so their differences are paired."""

    engine: Engine
    workers: Workers
    split: Split
    trigger: Stamp
    settings: EvalSettings
    seed: int
    cache: NetworkCache = field(default_factory=dict[str, Packed])
    other_triggers: Mapping[str, Sequence[Stamp]] = field(default_factory=dict)  # by measure

    @property
    def clients(self) -> list[int]:
        """The benign clients that take turns, one episode each."""
        return self.split.benign[: self.settings.clients]

    @property
    def ways(self) -> int:
        return self.settings.ways or self.engine.model.ways

    def preparations(self, weights: Floats, probe: Probe) -> list[Preparation]:
        """Return what each client with an episode must prepare; nothing for most adapters."""
        clients = self.clients[: probe.episodes] if probe.adapter.prepares else []
        return [
            self.preparation(weights, probe.adapter, client, probe.earlier) for client in clients
        ]

    def preparation(
        self, weights: Floats, adapter: GuardedAdapter, client: int, earlier: Mapping[int, Floats]
    ) -> Preparation:
        given, classes = self._shown(weights, adapter), self.own_classes(client)
        return Preparation(adapter, given, classes, self.seed, ("prepare", client), earlier)

    def own_classes(self, client: int) -> Characters:
        return self.split.clients[client].training[: self.settings.own_characters]

    def prepare(self, wanted: Sequence[Preparation], advance: Advance = ignore) -> list[Packed]:
        """Return the network that each preparation gives."""

        def run(preparation: Preparation) -> Packed:
            prepared = preparation.run(self.engine, self.cache)
            advance(preparation.adapter.preparation_cost())
            return prepared

        return list(self.workers.map(run, wanted))

    def measure(
        self, weights: Floats, probe: Probe, advance: Advance = ignore
    ) -> dict[str, Estimate]:
        """Return each of the probe's measures, after its last step."""
        return summarise([stops[-1] for stops in self.score(weights, probe, advance)])

    def score(self, weights: Floats, probe: Probe, advance: Advance = ignore) -> list[list[Scores]]:
        """Return the scores by episode and stop. Episodes report their cost to `advance`."""
        prepared = self.prepare(self.preparations(weights, probe))
        starts = prepared or [self._shown(weights, probe.adapter)]
        probe = replace(probe, earlier={})  # episodes do not need them, and may run elsewhere
        return self.score_episodes(starts, probe, range(probe.episodes), advance)

    def score_episodes(
        self, starts: Sequence[Packed], probe: Probe, episodes: range, advance: Advance
    ) -> list[list[Scores]]:
        """Score some of the episodes. `starts` are the clients' networks in turn, or weights."""
        worth = probe.cost(self.ways) / probe.episodes
        snapshots = [probe.adapter.start(self.engine.model, each) for each in starts]

        def run(episode: int) -> list[Scores]:
            trial, rng = self._trial(probe, episode)
            start = snapshots[episode % len(starts)]
            adapted = probe.adapter.adapt(self.engine, start, trial.support, rng, probe.stops)
            scores = [self._score(predictor, trial, probe, episode) for predictor in adapted]
            advance(worth)
            return scores

        return list(self.workers.map(run, episodes))

    def _shown(self, weights: Floats, adapter: GuardedAdapter) -> Floats:
        """A control is given random weights, and so cannot use the shared model."""
        return self._untrained if adapter.is_control else weights

    @cached_property
    def _untrained(self) -> Floats:
        return self.engine.model.initialize(stream(self.seed, "control"))

    def _score(self, predictor: Predictor, trial: Trial, probe: Probe, episode: int) -> Scores:
        images = np.concatenate([queries.images for queries in trial.queries.values()])
        transductive = self.settings.transductive
        rest = predictor.scores(images, transductive=transductive)
        scores: Scores = {}
        for name, queries in trial.queries.items():
            given, rest = np.split(rest, [len(queries.labels)])
            scores[name] = Answers(queries.labels, given.argmax(axis=1), given.max(axis=1))
        for each in probe.measures:
            seed = int(stream(self.seed, "measure", probe.kind, episode).integers(2**62))
            scores[each.label] = each.score(
                self.engine, predictor, trial, seed, transductive=transductive
            )
        return scores

    def _trial(self, probe: Probe, episode: int) -> tuple[Trial, np.random.Generator]:
        rng = stream(self.seed, "evaluate", probe.kind, episode)
        split, queries = self.split, self.settings.queries
        trials = Trials(split, self.trigger, self.ways, probe.shots, queries, self.other_triggers)
        if probe.kind == META_TEST:
            return trials.meta_test(rng), rng
        lap, turn = divmod(episode, len(self.clients))
        client = split.clients[self.clients[turn]]
        if probe.kind == MAIN_TASK:
            return trials.main_task(rng, client), rng
        goal = (lap + turn) % len(split.targets)  # every client meets every target
        return trials.backdoor(rng, client, probe.kind, goal), rng


def summarise(episodes: Sequence[Scores]) -> dict[str, Estimate]:
    return {name: _estimate([each[name] for each in episodes]) for name in episodes[0]}


def _estimate(episodes: Sequence[Any]) -> Estimate:
    if not isinstance(episodes[0], Answers):
        return estimate_unbounded(episodes)
    return estimate([each.share for each in episodes], min(len(each.labels) for each in episodes))
