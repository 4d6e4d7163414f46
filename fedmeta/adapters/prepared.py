"""An adapter's preparation for one model and client, which is done once and cached."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from fedmeta.adapters.guard import GuardedAdapter
from fedmeta.adapters.local import Local, NetworkCache, key_of
from fedmeta.core.arrays import Floats
from fedmeta.core.errors import machine_fault
from fedmeta.core.randomness import stream
from fedmeta.data.split import Characters
from fedmeta.learning.engine import Engine
from fedmeta.learning.packing import Packed, packed


@dataclass(frozen=True)
class Preparation:
    """A call of `Adapter.prepare`, as data that can be hashed or sent to a worker."""

    adapter: GuardedAdapter
    weights: Floats
    classes: Characters
    seed: int
    address: Sequence[int | str] = ()  # of the random stream
    earlier: Mapping[int, Floats] = field(default_factory=dict)  # by rounds back

    @cached_property
    def key(self) -> str:
        """A hash of all that determines the result but the engine."""
        about = self.adapter, self.seed, self.address, [*self.earlier]
        arrays: list[Packed] = [self.weights, *self.earlier.values(), *self.classes]
        return key_of(self.adapter.plugin, about, arrays)

    def run(self, engine: Engine, cache: NetworkCache) -> Packed:
        """Return the prepared network, from `cache` if it has it."""
        if (prepared := cache.get(self.key)) is None:
            cache[self.key] = prepared = self._prepared(engine, cache)
        return prepared

    def _prepared(self, engine: Engine, cache: NetworkCache) -> Packed:
        def prepare(weights: Floats) -> Packed:
            rng = stream(self.seed, *self.address)
            return self.adapter.prepare(
                weights, Local(engine, self.classes, rng, self.earlier, cache)
            )

        try:
            return prepare(self.weights)
        except Exception as error:
            if machine_fault(error) or not self.adapter.votes:
                raise
        # A hostile model must cost only its own vote. A fault in the code fails on any model.
        prepare(engine.model.initialize(stream(self.seed, "control")))
        return packed(engine.network(np.full_like(self.weights, np.nan)), engine.model)


def of_cohort(earlier: Mapping[int, Floats], cohort: int) -> dict[int, Floats]:
    return {back: np.atleast_2d(weights)[cohort] for back, weights in earlier.items()}


def secret_seed(classes: Characters) -> int:
    """Derive a seed from private data, so that it is repeatable and unknown to an attacker."""
    return int.from_bytes(hashlib.sha256(b"".join(each.tobytes() for each in classes)).digest())
