"""Choosing an engine and a device for a model and an algorithm."""

import copy
import ctypes
import os
import sys

from fedmeta.core.errors import first_line
from fedmeta.core.progress import Progress
from fedmeta.core.workers import raise_if_stopped
from fedmeta.learning.algorithms.base import ALGORITHMS
from fedmeta.learning.engines.base import LANES, Engine
from fedmeta.learning.precision import FLOAT32, settled_precision
from fedmeta.learning.settings import AlgorithmConfig
from fedmeta.models.base import MODELS, Model
from fedmeta.models.conv4 import Conv4
from fedmeta.models.module import ModuleModel

ENGINES = ("auto", "cpu", "reference", "batched")


def engines_for(model: str, algorithm: str) -> tuple[str, ...]:
    """List the engines that can train this. The tuned ones know only Conv4's first derivatives."""
    is_tuned = issubclass(MODELS[model], Conv4) and not ALGORITHMS[algorithm].needs_autograd
    return ENGINES[1:] if is_tuned else ("reference",)


def fastest_engine(model: Model, algorithm: str = AlgorithmConfig.name) -> str:
    """Name the engine for work that stays on the CPU, such as `classify`'s."""
    return "reference" if isinstance(model, ModuleModel) else engines_for(model.name, algorithm)[0]


def automatic_engine(gpu: bool | None, progress: Progress | None = None) -> str:
    """Name the engine that `auto` means in a simulation. With None, look for a GPU here."""
    return "batched" if (_has_cuda(progress) if gpu is None else gpu) else "cpu"


def _has_cuda(progress: Progress | None) -> bool:
    """Ask PyTorch only where there is a driver, since loading it takes seconds."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return device_for("batched", gpu=True, progress=progress) == "cuda"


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


def device_for(name: str, *, gpu: bool, progress: Progress | None = None) -> str:
    """Return where an engine computes, in a process that was given a GPU or was not."""
    if not gpu or name == "cpu":
        return "cpu"
    import torch

    if not torch.cuda.is_available():
        return "cpu"
    try:
        _try_gpu()
    except (AssertionError, RuntimeError) as error:  # a build without CUDA raises the former
        reason = first_line(error)
        (progress or Progress()).warn(f"PyTorch cannot use the GPU, so the CPU computes: {reason}.")
        return "cpu"
    return "cuda"


def _try_gpu() -> None:
    """PyTorch also calls a card available that it has no kernels for, or that is full."""
    import torch

    square = torch.ones(2, 2, device="cuda")
    (square @ square).sum().item()


def engine_for_client(
    model: Model,
    algorithm: str = AlgorithmConfig.name,
    *,
    gpu: bool,
    precision: str = FLOAT32,
    progress: Progress,
) -> tuple[str, Engine]:
    """Return a deployed client's engine, with its name."""
    name, device = (
        fastest_engine(model, algorithm),
        device_for("batched", gpu=gpu, progress=progress),
    )
    if name == "cpu" and device != "cpu":
        name = "batched"
    elif gpu and device == "cpu":
        progress.warn("The kit has gpu = true, but there is no GPU to use.")
    return name, create_engine(name, model, device, settled_precision(precision, name, progress))


def device_of(engine: Engine) -> str:
    return str(getattr(engine, "device", "cpu"))


def blank_engine(engine: Engine) -> Engine:
    """Return the engine for a network that starts afresh, with nothing pretrained in it."""
    if not engine.model.needs_blank:
        return engine
    from fedmeta.learning.engines.module import ModuleEngine

    assert isinstance(engine, ModuleEngine)
    blank = copy.copy(engine)
    blank.model = engine.model.blank
    return blank


def create_engine(name: str, model: Model, device: str = "cpu", precision: str = FLOAT32) -> Engine:
    # Imported here so that a run on the cpu engine never waits for PyTorch to load.
    if isinstance(model, ModuleModel):
        from fedmeta.learning.engines.module import ModuleEngine

        return ModuleEngine(model, device, precision)
    assert isinstance(model, Conv4)
    if name == "reference":
        from fedmeta.learning.engines.reference import ReferenceEngine

        return ReferenceEngine(model, device, precision)
    if name == "batched":
        from fedmeta.learning.engines.batched.engine import BatchedEngine

        return BatchedEngine(model, device, raise_if_stopped)
    from fedmeta.learning.engines.cpu.engine import CpuEngine

    return CpuEngine(model, precision)
