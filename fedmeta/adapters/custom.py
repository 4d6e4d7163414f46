"""A user's `Adapter`: plain PyTorch, seeded and checked."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

import numpy as np

from fedmeta.adapters import base
from fedmeta.adapters.base import Role
from fedmeta.adapters.predictors import LOGITS_PER_COSINE, Classifier
from fedmeta.core.arrays import Floats, Rng
from fedmeta.core.plugins import CUSTOM, Plugin, label_of
from fedmeta.data.episodes import Examples, to_floats
from fedmeta.data.split import Characters
from fedmeta.learning.algorithms.autograd import Batch
from fedmeta.learning.choice import device_of
from fedmeta.learning.engines.base import Engine
from fedmeta.learning.precision import FLOAT32
from fedmeta.models.base import Model

if TYPE_CHECKING:
    from torch import Tensor

    from fedmeta.learning.network import Network


@dataclass(frozen=True)
class Local:
    """What one client has."""

    classes: list["Tensor"] = field(repr=False)  # each (count, channels, size, size), from 0 to 1
    rng: Rng
    _model: Model = field(repr=False)
    _device: str = field(repr=False)
    _precision: str = field(default=FLOAT32, repr=False)

    @classmethod
    def _of(
        cls,
        classes: Characters,
        rng: Rng,
        model: Model,
        device: str = "cpu",
        precision: str = FLOAT32,
    ) -> Self:
        from fedmeta.learning.network import as_tensor

        tensors = [as_tensor(to_floats(each), device) for each in classes]
        return cls(tensors, rng, model, device, precision)

    def fresh(self) -> "Network":
        """Return a randomly initialised network of the shared one's architecture."""
        from fedmeta.learning.network import network_of, sped_up

        blank = self._model.blank
        network = network_of(blank, blank.initialize(self.rng), self._device)
        return sped_up(network, blank, self._precision)


class Adapter:
    """What a client does with the shared model. A new one is made for each call."""

    def prepare(self, network: "Network", local: Local) -> "Network":
        """Return the network that episodes start from. It runs once for a model and a client."""
        return network

    def adapt(self, network: "Network", support: Batch) -> Callable[["Tensor"], "Tensor"]:
        """Return a function from images to logits over the support set's classes."""
        import torch
        from torch.nn import functional

        with torch.no_grad():
            features = network.eval().embed(support.images)
        sums = functional.one_hot(support.labels).T.float() @ features
        directions = functional.normalize(sums)
        return lambda images: (
            LOGITS_PER_COSINE * functional.normalize(network.embed(images)) @ directions.T
        )


class CustomAdapter(base.Adapter):
    """What it prepares is a whole network's tensors, as the bytes of a safetensors file."""

    name = CUSTOM
    about = "is your own code"
    role = Role.DEFENCE
    logits_per_score = 1

    def __init__(self, plugin: Plugin) -> None:
        from fedmeta.models.generator import seeded

        self._plugin = plugin
        with seeded(0):
            kind = type(plugin.build(Adapter))
        self._prepares = kind.prepare is not Adapter.prepare
        self._adapts = kind.adapt is not Adapter.adapt

    @property
    def label(self) -> str:
        return label_of(self._plugin.name)

    @property
    def prepares(self) -> bool:
        return self._prepares

    def prepare(self, engine: Engine, weights: Floats, classes: Characters, rng: Rng) -> Floats:
        from fedmeta.learning.network import network_of, sped_up
        from fedmeta.learning.packing import packed

        model, device = engine.model, device_of(engine)
        local = Local._of(classes, rng, model, device, engine.precision)
        sample = Local._of([each[:4] for each in classes[:2]], rng, model, device).classes
        with self._running(_seed(rng)):
            adapter = self._plugin.build(Adapter)
            before = {key: _snapshot(value) for key, value in vars(adapter).items()}
            shared = sped_up(network_of(model, weights, device), model, engine.precision)
            network = adapter.prepare(shared.eval(), local)
            changed = [
                key for key, now in vars(adapter).items() if before.get(key) != _snapshot(now)
            ]
            if changed and self._adapts:
                raise TypeError(
                    f"`prepare` changes self.{changed[0]}, which `adapt` would never see. Keep a "
                    "tensor with network.register_buffer, and read it from the network"
                )
            return packed(network, model, sample, device)

    def unpacked(self, model: Model, prepared: Floats) -> tuple[Model, Floats]:
        from fedmeta.learning.packing import unpacked

        return unpacked(prepared, model) if self.prepares else (model, prepared)

    def adapt(self, engine: Engine, weights: Floats, support: Examples, rng: Rng) -> Classifier:
        import torch

        from fedmeta.learning.network import as_tensor, network_of, sped_up
        from fedmeta.learning.packing import restored_network
        from fedmeta.models.norms import EpisodeStatistics

        device, seed = device_of(engine), _seed(rng)
        if self.prepares:
            network = restored_network(weights, engine.model, device).eval()
        else:
            network = network_of(engine.model, weights, device).eval()
        known = as_tensor(support.images, device)
        statistics = EpisodeStatistics(network.embedding, known)
        sped_up(network, engine.model, engine.precision)
        examples = Batch(known.clone(), torch.tensor(support.labels, device=device))
        with self._running(seed):
            predict = self._plugin.build(Adapter).adapt(network, examples)
            if not callable(predict):
                raise TypeError("`adapt` must return a function from images to logits")
        statistics.predicting = True

        def scores(queries: Floats, transductive: bool) -> Floats:
            images = as_tensor(queries, device)
            statistics.support = torch.cat([known, images]) if transductive else known
            with self._running(seed), torch.no_grad():
                return _checked(predict(images), (len(queries), int(support.labels.max()) + 1))

        return _Function(scores)

    @contextmanager
    def _running(self, seed: int) -> Iterator[None]:
        import torch

        from fedmeta.models.generator import seeded

        with seeded(seed), self._plugin.blamed(), torch.enable_grad():
            torch.set_num_threads(1)  # its sums vary with the thread count
            yield


@dataclass(frozen=True)
class _Function(Classifier):
    function: Callable[[Floats, bool], Floats]

    def scores(self, queries: Floats, *, transductive: bool = False) -> Floats:
        return self.function(queries, transductive)


def _snapshot(value: object) -> object:
    """Return what differs if `value` is replaced, or changed in place."""
    from torch import Tensor, nn

    if isinstance(value, nn.Module):
        return _snapshot(value.state_dict(keep_vars=True))
    if isinstance(value, dict):
        return [_snapshot(each) for each in value.items()]
    if isinstance(value, list | tuple | set):
        return [_snapshot(each) for each in value]
    if isinstance(value, Tensor | np.ndarray):
        return id(value), value._version if isinstance(value, Tensor) else value.tobytes()
    return repr(value) if isinstance(value, str | int | float) else id(value)


def _seed(rng: Rng) -> int:
    return int(rng.integers(2**62))


def _checked(logits: object, shape: tuple[int, int]) -> Floats:
    from torch import Tensor

    if not isinstance(logits, Tensor) or logits.shape != shape:
        found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise TypeError(f"the function from `adapt` must give logits of shape {shape}, not {found}")
    scores: Floats = logits.float().numpy(force=True)
    if np.isnan(scores).any():
        raise TypeError("the function from `adapt` gave logits that are not numbers (NaN)")
    return scores
