"""Measuring one model under one adapter."""

from dataclasses import dataclass

import numpy as np

from fedmeta.arrays import Floats
from fedmeta.attacks.triggers import Trigger
from fedmeta.config.schema import EvalConfig
from fedmeta.data.split import Split
from fedmeta.defenses.adapters import ADAPTERS
from fedmeta.evaluation.intervals import Estimate, estimate
from fedmeta.evaluation.trials import Trial, backdoor_trial, main_task_trial, meta_test_trial
from fedmeta.learning.engine import Engine
from fedmeta.progress import Advance, ignore
from fedmeta.randomness import stream
from fedmeta.workers import Workers

META_TEST = "meta-test"
MAIN_TASK = "main-task"


@dataclass(frozen=True)
class Probe:
    """One series of episodes."""

    kind: str  # META_TEST, MAIN_TASK, or a case of the backdoor
    adapter: str
    shots: int
    episodes: int


@dataclass(frozen=True)
class Evaluator:
    """Every model and adapter meets the same episodes, so their differences are paired."""

    engine: Engine
    workers: Workers
    split: Split
    trigger: Trigger
    settings: EvalConfig
    seed: int

    def measure(
        self, weights: Floats, probe: Probe, advance: Advance = ignore, worth: float = 1
    ) -> dict[str, Estimate]:
        """Return each of the probe's measures. Episodes report shares of `worth` to `advance`."""
        adapter = ADAPTERS[probe.adapter]

        def run(episode: int) -> dict[str, tuple[float, int]]:
            trial, rng = self._trial(probe, episode)
            settings = adapter.settings(self.settings)
            predictor = adapter.adapt(self.engine, weights, trial.support, rng, settings)
            images = np.concatenate([queries.images for queries in trial.queries.values()])
            answers = predictor.predict(images, transductive=self.settings.transductive)
            shares = {}
            for name, queries in trial.queries.items():
                given, answers = np.split(answers, [len(queries.labels)])
                shares[name] = float(np.mean(given == queries.labels)), len(given)
            advance(worth / probe.episodes)
            return shares

        episodes = list(self.workers.map(run, range(probe.episodes)))
        return {
            name: estimate([shares[name][0] for shares in episodes], queries)
            for name, (_, queries) in episodes[0].items()
        }

    def _trial(self, probe: Probe, episode: int) -> tuple[Trial, np.random.Generator]:
        rng = stream(self.seed, "evaluate", probe.kind, episode)
        split, ways, shots = self.split, self.engine.model.ways, probe.shots
        if probe.kind == META_TEST:
            return meta_test_trial(rng, split, ways, shots), rng
        client = split.clients[split.benign[episode % len(split.benign)]]
        if probe.kind == MAIN_TASK:
            return main_task_trial(rng, client, ways, shots), rng
        return backdoor_trial(rng, split, client, self.trigger, probe.kind, ways, shots), rng
