"""Where trained weights are kept, so that a client trains each of them once."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from fedmeta.core.arrays import Floats, Pixels


class WeightCache(Protocol):
    """Keeps prepared weights under their key. A `dict` is one."""

    def get(self, key: str, /) -> Floats | None: ...

    def __setitem__(self, key: str, weights: Floats, /) -> None: ...


def key_of(about: object, arrays: Sequence[Floats | Pixels]) -> str:
    """Hash the settings and arrays that determine some weights."""
    digest = hashlib.sha256(repr((about, [each.shape for each in arrays])).encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def once(cache: WeightCache, key: str, train: Callable[[], Floats]) -> Floats:
    """Return the weights under `key`, and train them only if `cache` lacks them."""
    if (weights := cache.get(key)) is None:
        cache[key] = weights = train()
    return weights
