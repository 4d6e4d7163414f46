"""Measuring one model under one adapter."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from fedmeta.adapters.base import Adapter
from fedmeta.adapters.cache import WeightCache
from fedmeta.adapters.predictors import Predictor
from fedmeta.adapters.prepared import Preparation
from fedmeta.arrays import Floats
from fedmeta.attacks.triggers.base import Stamp
from fedmeta.data.split import Split
from fedmeta.evaluation.intervals import Estimate, estimate
from fedmeta.evaluation.settings import EvalSettings
from fedmeta.evaluation.trials import Trial, Trials
from fedmeta.learning.engines.base import Engine
from fedmeta.progress import Advance, ignore
from fedmeta.randomness import stream
from fedmeta.workers import Workers

META_TEST = "meta-test"
MAIN_TASK = "main-task"

Scores = dict[str, tuple[float, int]]  # by measure: the share of its queries, and their number


@dataclass(frozen=True)
class Probe:
    """One series of episodes."""

    kind: str  # META_TEST, MAIN_TASK, or a case of the backdoor
    adapter: Adapter
    shots: int
    episodes: int
    stops: Sequence[int] = ()  # the steps after which to score; none: the last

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
    cache: WeightCache = field(default_factory=dict[str, Floats])

    @property
    def clients(self) -> list[int]:
        """The benign clients that take turns, one episode each."""
        return self.split.benign[: self.settings.clients]

    @property
    def ways(self) -> int:
        return self.settings.ways or self.engine.model.ways

    def preparations(self, weights: Floats, probe: Probe) -> list[Preparation]:
        """Return what each client with an episode must prepare; nothing for most adapters."""
        adapter, limit = probe.adapter, self.settings.own_characters
        if not adapter.prepares:
            return []
        given = weights if adapter.uses_weights else np.zeros_like(weights)
        data = {each: self.split.clients[each].training for each in self.clients[: probe.episodes]}
        return [
            Preparation(adapter, given, classes[:limit], self.seed, ("prepare", client))
            for client, classes in data.items()
        ]

    def prepare(self, wanted: Sequence[Preparation], advance: Advance = ignore) -> list[Floats]:
        """Return the weights that each preparation gives."""

        def run(preparation: Preparation) -> Floats:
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
        starts = self.prepare(self.preparations(weights, probe)) or [weights]
        return self.score_episodes(starts, probe, range(probe.episodes), advance)

    def score_episodes(
        self, starts: Sequence[Floats], probe: Probe, episodes: range, advance: Advance
    ) -> list[list[Scores]]:
        """Score some of the episodes. `starts` are the prepared weights of each client in turn."""
        worth = probe.cost(self.ways) / probe.episodes

        def run(episode: int) -> list[Scores]:
            trial, rng = self._trial(probe, episode)
            start = starts[episode % len(starts)]
            adapted = probe.adapter.trace(self.engine, start, trial.support, rng, probe.stops)
            scores = [self._score(predictor, trial) for predictor in adapted]
            advance(worth)
            return scores

        return list(self.workers.map(run, episodes))

    def _score(self, predictor: Predictor, trial: Trial) -> Scores:
        images = np.concatenate([queries.images for queries in trial.queries.values()])
        answers = predictor.predict(images, transductive=self.settings.transductive)
        scores = {}
        for name, queries in trial.queries.items():
            given, answers = np.split(answers, [len(queries.labels)])
            scores[name] = float(np.mean(given == queries.labels)), len(given)
        return scores

    def _trial(self, probe: Probe, episode: int) -> tuple[Trial, np.random.Generator]:
        rng = stream(self.seed, "evaluate", probe.kind, episode)
        split, trials = (
            self.split,
            Trials(self.split, self.trigger, self.ways, probe.shots, self.settings.queries),
        )
        if probe.kind == META_TEST:
            return trials.meta_test(rng), rng
        lap, turn = divmod(episode, len(self.clients))
        client = split.clients[self.clients[turn]]
        if probe.kind == MAIN_TASK:
            return trials.main_task(rng, client), rng
        goal = (lap + turn) % len(split.targets)  # every client meets every target
        return trials.backdoor(rng, client, probe.kind, goal), rng


def summarise(episodes: Sequence[Scores]) -> dict[str, Estimate]:
    return {
        name: estimate(
            [each[name][0] for each in episodes], min(each[name][1] for each in episodes)
        )
        for name in episodes[0]
    }
