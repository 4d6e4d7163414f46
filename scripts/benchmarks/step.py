"""The step on one core.

PyTorch is timed on its bare inner loop. On the standard step, fedmeta is timed through a whole
round, with its messages, episode sampling and averaging.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from fedmeta.adapters.attention_distil import AttentionDistil
from fedmeta.arrays import Indices
from fedmeta.data.episodes import Examples, mini_batches
from fedmeta.learning.choice import create_engine
from fedmeta.learning.models.conv4 import Conv4, PooledConv4
from fedmeta.learning.settings import TaskConfig
from fedmeta.learning.state import Learner, ReptileConfig
from fedmeta.randomness import stream

from .eager import cross_entropy, inner_loop, make_adam, make_module
from .flops import step_flops
from .stages import Bench, open_bench, prepare
from .table import Row, Target, ratio
from .timing import pinned, time_in_turn

Work = Callable[[], float]

_TASK, _INNER = TaskConfig(), ReptileConfig()
_MODELS = {
    "conv4": Conv4(_TASK.ways),
    "conv4_pooled": PooledConv4(_TASK.ways),
    "conv4, 84x84x3": Conv4(_TASK.ways, 84, channels=3),
    "conv4_pooled, 84x84x3": PooledConv4(_TASK.ways, 84, channels=3),
}
_ROUND, _ENGINE, _EAGER = "fedmeta's whole round", "cpu engine", "eager PyTorch"
_SGEMM_SIDE = 1024
_SANITIZER_STEPS = 10


def _episode(model: Conv4) -> tuple[Examples, Indices]:
    """Noise stands in for pictures, so that it comes in any shape."""
    rng, count = stream(0, "benchmark"), _TASK.ways * _TASK.shots
    images = rng.random((count, *model.image_shape), np.float32)
    steps = _INNER.inner_steps if model.channels == 1 else 2  # keeps a timing short
    batches = mini_batches(rng, count, steps, _INNER.batch_size)
    return Examples(images, np.arange(count) % _TASK.ways), batches


def _pytorch(model: Conv4, *, tuned: bool = False, compiled: bool = False) -> Work:
    support, batches = _episode(model)
    module = make_module(model, model.initialize(stream(0, "benchmark")), tuned=tuned)
    adam = make_adam(module, _INNER.inner_rate, tuned=tuned)
    start = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    loss = torch.compile(cross_entropy, dynamic=False) if compiled else cross_entropy

    def work() -> float:
        # As in Reptile. Fitting one episode for ever could end in slow, subnormal gradients.
        module.load_state_dict(start)
        inner_loop(module, adam, support, batches, loss)
        return len(batches)

    return work


def _engine(model: Conv4) -> Work:
    support, batches = _episode(model)
    engine, start = create_engine("cpu", model), model.initialize(stream(0, "benchmark"))
    learner = Learner.starting_from(start)

    def work() -> float:
        learner.weights[:] = start
        engine.fit(learner, support.images, support.labels, batches, _INNER.inner_rate)
        return len(batches)

    return work


def _sgemms() -> dict[str, Work]:
    """A large product in NumPy's BLAS and in PyTorch's, each counted in FLOP."""
    a, b, c = stream(0, "benchmark").random((3, _SGEMM_SIDE, _SGEMM_SIDE), np.float32)
    x, y, z = map(torch.from_numpy, (a, b, c))

    def work(multiply: Callable[[], object]) -> float:
        multiply()
        return 2.0 * _SGEMM_SIDE**3

    return {
        "NumPy": partial(work, partial(np.matmul, a, b, out=c)),
        "PyTorch": partial(work, partial(torch.mm, x, y, out=z)),
    }


def _milliseconds(measure: str, seconds: Sequence[float]) -> Row:
    return Row(measure, [1000 * each for each in seconds], "ms")


def _steps(
    name: str, ours: dict[str, Work], repeats: int, seconds: float, *, compiled: bool
) -> Iterator[Row]:
    """Ratios are for the last of `ours`."""
    model, sgemms, judged = _MODELS[name], _sgemms(), list(ours)[-1]
    theirs = {_EAGER: _pytorch(model), "tuned PyTorch": _pytorch(model, tuned=True)}
    if compiled:
        theirs["torch.compile"] = _pytorch(model, tuned=True, compiled=True)
    times = time_in_turn(theirs | ours | sgemms, repeats, seconds)
    for contender in theirs | ours:
        yield _milliseconds(f"{name}: {contender}", times[contender])
    for peer in theirs:
        target: Target | None = ("≥", 3.5) if (judged, peer) == (_ROUND, _EAGER) else None
        yield ratio(f"{name}: {judged} against {peer}", times[peer], times[judged], target)
    per_flop = np.min([times[library] for library in sgemms], axis=0)
    yield Row(f"{name}: the core's SGEMM rate meanwhile", (1e-9 / per_flop).tolist(), "GFLOP/s")
    for padding, counted in ((True, "with"), (False, "without")):
        flops = step_flops(model, _INNER.batch_size, padding=padding)
        shares = (100 * flops * per_flop / times[judged]).tolist()
        yield Row(f"{name}: share of it, {flops / 1e6:,.0f} MFLOP {counted} padding", shares, "%")


def _sanitizer(bench: Bench) -> Work:
    experiment = bench.experiment
    engine = create_engine(experiment.config.engine, experiment.model)
    classes = experiment.split.clients[0].training
    sanitizer = replace(AttentionDistil.configured(experiment.config.eval), steps=_SANITIZER_STEPS)

    def work() -> float:
        sanitizer.prepare(engine, bench.weights, classes, stream(0, "benchmark"))
        return sanitizer.steps

    return work


def _adapters(cpu: Bench, reference: Bench, repeats: int, seconds: float) -> Iterator[Row]:
    makers: dict[str, Callable[[Bench], Work]] = {
        "Evaluation episode (finetune)": lambda bench: partial(bench.evaluate, 1),
        "Step of attention_distil": _sanitizer,
    }
    for name, make in makers.items():
        times = time_in_turn({"reference": make(reference), "cpu": make(cpu)}, repeats, seconds)
        for engine, samples in times.items():
            yield _milliseconds(f"{name}: {engine} engine", samples)
        yield ratio(f"{name}: cpu against reference", times["reference"], times["cpu"])


def measure(repeats: int, seconds: float, episodes: int, *, compiled: bool) -> Iterator[Row]:
    experiment = prepare(["data=glyphs", f"pretrain.episodes={episodes}"])
    with (
        pinned(1),
        threadpool_limits(1),
        open_bench(experiment, 1) as cpu,
        open_bench(experiment, 1, "reference") as reference,
    ):
        for name, model in _MODELS.items():
            ours = {_ENGINE: _engine(model)}
            if model == experiment.model:
                ours[_ROUND] = cpu.pretrain
            yield from _steps(name, ours, repeats, seconds, compiled=compiled)
        yield from _adapters(cpu, reference, repeats, seconds)
