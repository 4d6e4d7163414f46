"""How much of a training's time is spent outside the engine's compiled steps.

Those are the network's passes, the loss and the optimiser. Augmentation counts as outside them.
"""

import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

from threadpoolctl import threadpool_limits

from fedmeta.adapters.local import Local
from fedmeta.adapters.sanitizer import Sanitizer
from fedmeta.core.randomness import stream
from fedmeta.core.workers import Workers
from fedmeta.learning.accel.cpu import loops
from fedmeta.learning.algorithms.base import LocalTraining
from fedmeta.learning.algorithms.reptile_matching import ReptileMatching
from fedmeta.learning.choice import create_engine
from fedmeta.learning.state import Learner
from fedmeta.models.conv4 import Conv4

from .stages import initial_weights, prepare
from .table import Row


class _Timed:
    """Stands in for a module of kernels, and adds up their time."""

    def __init__(self, kernels: Any) -> None:
        self._kernels, self.seconds = kernels, 0.0

    def __getattr__(self, name: str) -> Callable[..., None]:
        def timed(*arguments: Any) -> None:
            start = time.perf_counter()
            getattr(self._kernels, name)(*arguments)
            self.seconds += time.perf_counter() - start

        return timed


def measure(steps: int, precision: str) -> Iterator[Row]:
    experiment = prepare(["experiment=small_clients"])
    model, client, settings = (
        experiment.model,
        experiment.split.clients[0],
        experiment.config.pretrain,
    )
    assert isinstance(model, Conv4)
    engine, passes = create_engine("cpu", model, precision=precision), _Timed(loops)
    weights, trainer = initial_weights(experiment), ReptileMatching()
    sample = trainer.episode_sampler(client, model, 1, settings.batch_size)
    local = LocalTraining(engine, Workers(1), settings, sample, stream)

    def sanitize(steps: int) -> None:
        own = Local(engine, client.training, stream(0))
        with engine.running(seed=0):
            Sanitizer(steps=steps, trust=1).prepare(engine.network(weights), own)

    def match(steps: int) -> None:
        for episode in range(steps // settings.inner_steps):
            list(trainer.inner_loop(local, Learner.starting_from(weights), stream(episode)))

    with threadpool_limits(1), patch("fedmeta.learning.accel.cpu.kernels.loops", passes):
        for name, work in {"The sanitizer": sanitize, "Matching-loss training": match}.items():
            work(settings.inner_steps)
            passes.seconds, start = 0, time.perf_counter()
            work(steps)
            seconds = time.perf_counter() - start
            yield Row(f"{name}: a step", [1000 * seconds / steps], "ms")
            outside = 100 * (1 - passes.seconds / seconds)
            yield Row(f"{name}: outside the engine's kernels", [outside], "%", ("<", 15))
