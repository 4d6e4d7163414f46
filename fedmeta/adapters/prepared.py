"""Work that is done once for a model and a client, and kept."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from fedmeta.adapters.adapters import Preparation
from fedmeta.arrays import Floats
from fedmeta.data.split import Characters
from fedmeta.learning.engines.base import Engine
from fedmeta.randomness import stream


class Shelf(Protocol):
    """Keeps prepared weights under their key. A `dict` is one."""

    def get(self, key: str, /) -> Floats | None: ...

    def __setitem__(self, key: str, weights: Floats, /) -> None: ...


@dataclass(frozen=True)
class Request:
    preparation: Preparation
    weights: Floats
    own: Characters
    settings: Any
    seed: int
    address: Sequence[int | str]  # of the random stream

    @cached_property
    def key(self) -> str:
        """Hash all that determines the result, apart from the engine."""
        shapes = [drawings.shape for drawings in self.own]
        about = (self.preparation.run.__name__, self.settings, self.seed, self.address, shapes)
        digest = hashlib.sha256(repr(about).encode())
        for array in (self.weights, *self.own):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()

    def fulfil(self, engine: Engine, shelf: Shelf) -> Floats:
        if (prepared := shelf.get(self.key)) is None:
            rng = stream(self.seed, *self.address)
            prepared = self.preparation.run(engine, self.weights, self.own, rng, self.settings)
            shelf[self.key] = prepared
        return prepared


def secret_seed(own: Characters) -> int:
    """A seed that follows from private data is repeatable, and unknown to an attacker."""
    return int.from_bytes(hashlib.sha256(b"".join(each.tobytes() for each in own)).digest())
