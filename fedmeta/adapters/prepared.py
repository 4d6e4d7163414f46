"""An adapter's preparation for one model and client, which is done once and cached."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from fedmeta.adapters.guard import GuardedAdapter
from fedmeta.adapters.local import Local, NetworkCache, key_of
from fedmeta.core.arrays import Floats
from fedmeta.core.randomness import stream
from fedmeta.data.split import Characters
from fedmeta.learning.engine import Engine
from fedmeta.learning.packing import Packed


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
            rng = stream(self.seed, *self.address)
            local = Local(engine, self.classes, rng, self.earlier, cache)
            cache[self.key] = prepared = self.adapter.prepare(self.weights, local)
        return prepared


def secret_seed(classes: Characters) -> int:
    """Derive a seed from private data, so that it is repeatable and unknown to an attacker."""
    return int.from_bytes(hashlib.sha256(b"".join(each.tobytes() for each in classes)).digest())
