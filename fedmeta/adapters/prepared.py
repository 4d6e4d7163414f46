"""An adapter's preparation for one model and client, which is done once and cached."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from fedmeta.adapters.base import Adapter
from fedmeta.adapters.cache import WeightCache, key_of, once
from fedmeta.core.arrays import Floats
from fedmeta.core.randomness import stream
from fedmeta.data.split import Characters
from fedmeta.learning.engines.base import Engine


@dataclass(frozen=True)
class Preparation:
    """A call of `Adapter.prepare`, as data that can be hashed or sent to a worker."""

    adapter: Adapter
    weights: Floats
    classes: Characters
    seed: int
    address: Sequence[int | str]  # of the random stream

    @cached_property
    def key(self) -> str:
        """The adapter's name, and a hash of all that determines the result but the engine."""
        about = (vars(self.adapter), self.seed, self.address)
        return f"{self.adapter.name}/{key_of(about, [self.weights, *self.classes])}"

    def run(self, engine: Engine, cache: WeightCache) -> Floats:
        """Return the prepared weights, from `cache` if it has them."""
        given = cache, engine, self.weights, self.classes, stream(self.seed, *self.address)
        return once(cache, self.key, lambda: self.adapter.prepare_with(*given))


def secret_seed(classes: Characters) -> int:
    """Derive a seed from private data, so that it is repeatable and unknown to an attacker."""
    return int.from_bytes(hashlib.sha256(b"".join(each.tobytes() for each in classes)).digest())
