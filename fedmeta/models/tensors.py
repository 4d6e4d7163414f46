"""Named arrays that can be compared and hashed, and so be a part of a model's description."""

import hashlib
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Tensors(Mapping[str, NDArray[Any]]):
    """Two are equal if their content is. The arrays must not change."""

    def __init__(self, arrays: Mapping[str, NDArray[Any]] | None = None) -> None:
        self._arrays = dict(sorted((arrays or {}).items()))

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    @cached_property
    def sha256(self) -> str:
        digest = hashlib.sha256()
        for name, array in self._arrays.items():
            digest.update(repr((name, array.dtype.str, array.shape)).encode())
            digest.update(array.tobytes())
        return digest.hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tensors) and self.sha256 == other.sha256

    def __hash__(self) -> int:
        return hash(self.sha256)

    def __repr__(self) -> str:
        return f"Tensors({self.sha256})"

    def unlike(self, others: Mapping[str, NDArray[Any]]) -> "Tensors":
        """Return those that `others` lack, or have with other values."""
        return Tensors(
            {
                name: array
                for name, array in self.items()
                if name not in others
                or not (array is others[name] or np.array_equal(array, others[name]))
            }
        )
