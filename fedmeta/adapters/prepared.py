"""An adapter's preparation for one model and client, which is done once and cached."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from fedmeta.adapters.base import Adapter
from fedmeta.arrays import Floats
from fedmeta.data.split import Characters
from fedmeta.learning.engines.base import Engine
from fedmeta.randomness import stream


class WeightCache(Protocol):
    """Keeps prepared weights under their key. A `dict` is one."""

    def get(self, key: str, /) -> Floats | None: ...

    def __setitem__(self, key: str, weights: Floats, /) -> None: ...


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
        """Hash all that determines the result, apart from the engine."""
        shapes = [each.shape for each in self.classes]
        about = (self.adapter.name, vars(self.adapter), self.seed, self.address, shapes)
        digest = hashlib.sha256(repr(about).encode())
        for array in (self.weights, *self.classes):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()

    def run(self, engine: Engine, cache: WeightCache) -> Floats:
        """Return the prepared weights, from `cache` if it has them."""
        if (prepared := cache.get(self.key)) is None:
            rng = stream(self.seed, *self.address)
            prepared = self.adapter.prepare(engine, self.weights, self.classes, rng)
            cache[self.key] = prepared
        return prepared


def secret_seed(classes: Characters) -> int:
    """Derive a seed from private data, so that it is repeatable and unknown to an attacker."""
    return int.from_bytes(hashlib.sha256(b"".join(each.tobytes() for each in classes)).digest())
