"""Runs a user's `Algorithm`: seeded, checked, and blamed for its own faults."""

from contextlib import nullcontext
from typing import TYPE_CHECKING

from fedmeta.core.errors import ConfigError
from fedmeta.core.lazy import Tensor, torch
from fedmeta.core.plugins import CUSTOM, Plugin
from fedmeta.data.tensors import Batch, as_array
from fedmeta.learning.algorithms.base import Algorithm
from fedmeta.learning.engine import seed_of

if TYPE_CHECKING:
    from fedmeta.learning.network import Network

_DRAWS: dict[Plugin, bool] = {}  # whether its first call drew a random number


class GuardedAlgorithm(Algorithm):
    name = CUSTOM
    about = "descends your loss"

    def __init__(self, plugin: Plugin) -> None:
        self._plugin, self._algorithm = plugin, plugin.build(Algorithm)
        if type(self._algorithm).loss is Algorithm.loss:
            raise ConfigError(f"The algorithm {plugin.name} needs a method `loss`.")

    def loss(self, network: "Network", support: Batch, queries: Batch) -> Tensor:
        """Seeding admits one thread at a time, so a loss that draws nothing is spared it."""
        from fedmeta.models.generator import seeded

        draws = _DRAWS.get(self._plugin, True)
        generator = seeded(seed_of(as_array(support.images))) if draws else nullcontext()
        with generator, self._plugin.blamed():
            before = torch.get_rng_state()
            value = self._algorithm.loss(network, support, queries)
            _DRAWS.setdefault(self._plugin, not torch.equal(before, torch.get_rng_state()))
            if not (isinstance(value, torch.Tensor) and value.numel() == 1 and value.requires_grad):
                raise TypeError("`loss` must return one number, as a tensor with a gradient")
        return value
