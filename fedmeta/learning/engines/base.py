"""The interface behind which inner loops run."""

import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np

from fedmeta.arrays import Floats, Indices
from fedmeta.config.plugin import CUSTOM
from fedmeta.config.schema import RuntimeConfig
from fedmeta.learning.models.base import Model
from fedmeta.learning.models.conv4 import Conv4

ENGINES = ("auto", "cpu", "reference", "batched")

# The most episodes that the batched engine trains at once. Each has a lane of the batch.
LANES = 64

# Adam runs with beta1 = 0, as in Reptile, so it has no first moment.
ADAM_BETA2 = 0.999
ADAM_EPSILON = 1e-8

_STEPS_PER_TURN = 10

# From a batch's features to a loss's gradient by them. It must not call the engine.
FeatureGradient = Callable[[Floats], Floats]


@dataclass
class Learner:
    """Weights and Adam's state. Engines update both in place."""

    weights: Floats
    moment: Floats
    steps: int = 0

    @classmethod
    def starting_from(cls, weights: Floats) -> Self:
        return cls(weights.copy(), np.zeros_like(weights))


class Engine(Protocol):
    """Trains and applies one model. Any number of threads may call an engine at once.

    Images are float32 of shape (count, *model.image_shape). Drawings have ink 1 and paper 0.
    """

    @property
    def model(self) -> Model: ...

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


def turns(batches: Indices) -> Iterator[Indices]:
    """Cut an inner loop into short runs, between which a worker can stop or change task."""
    # Imported here so that the batched engine's check needs only NumPy and PyTorch.
    from fedmeta.workers import raise_if_stopped

    for start in range(0, len(batches), _STEPS_PER_TURN):
        raise_if_stopped()
        yield batches[start : start + _STEPS_PER_TURN]


def engines_for(model: str, algorithm: str) -> tuple[str, ...]:
    """The tuned engines know only Conv4, and only first derivatives."""
    needs_pytorch = model == CUSTOM or algorithm in (CUSTOM, "maml")
    return ("reference",) if needs_pytorch else ENGINES[1:]


def fastest_engine(model: Model, algorithm: str = "reptile") -> str:
    """Name the engine for work that stays on the CPU: a deployed client's, and `classify`."""
    return engines_for(model.name, algorithm)[0]


def automatic_engine(runtime: RuntimeConfig) -> str:
    """Name the engine that `auto` means in a simulation."""
    gpu = runtime.gpus_per_worker > 0 if runtime.name == "ray" else _has_cuda()
    return "batched" if gpu else "cpu"


def _has_cuda() -> bool:
    """Ask PyTorch only where there is a driver, since loading it takes seconds."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return device_for("batched", gpu=True) == "cuda"


def threads_for(name: str, workers: int) -> int:
    """Return how many threads call an engine. The batched one needs a caller for each lane."""
    return LANES if name == "batched" else workers


def clients_at_once(name: str, workers: int) -> int:
    """More clients than workers are under way, so that the workers' queue never runs dry."""
    return LANES if name == "batched" else 4 * workers


def episodes_at_once(name: str, device: str, cores: int) -> int:
    """Return roughly how many episodes take a step in the time that one takes alone."""
    if name != "batched":
        return cores
    return 1 if device == "cpu" else LANES


def device_for(name: str, *, gpu: bool) -> str:
    """Return where an engine computes, in a process that was given a GPU or was not."""
    if not gpu or name == "cpu":
        return "cpu"
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def create_engine(name: str, model: Model, device: str = "cpu") -> Engine:
    # Imported here so that a run on the cpu engine never waits for PyTorch to load.
    if not isinstance(model, Conv4):
        from fedmeta.learning.own_model import OwnEngine

        return OwnEngine(model, device)
    if name == "reference":
        from fedmeta.learning.engines.reference import ReferenceEngine

        return ReferenceEngine(model, device)
    if name == "batched":
        from fedmeta.learning.engines.batched.engine import BatchedEngine
        from fedmeta.workers import raise_if_stopped

        return BatchedEngine(model, device, raise_if_stopped)
    from fedmeta.learning.engines.cpu.engine import CpuEngine

    return CpuEngine(model)
