"""An ArrayRecord that encodes its arrays only when something looks at them.

In a local simulation nothing does, and encoding and decoding took a third of a short round's time
outside the kernels. To a mod, to Ray or to the network it is an ordinary record.
"""

import threading
from collections.abc import Callable, ItemsView, Iterator, KeysView, MutableMapping, ValuesView
from copy import deepcopy
from typing import Any

from flwr.app import Array, ArrayRecord

Encode = Callable[[], dict[str, Array]]

# NumPy parses an array's header with `ast`, which two threads cannot use at once in some
# releases of Python 3.11 and 3.12: it raises "AST constructor recursion depth mismatch".
DECODING = threading.Lock()
_OPENING = threading.Lock()


class _Arrays(MutableMapping[str, Array]):
    """Stands in for the dict in which a record keeps its arrays."""

    def __init__(self, encode: Encode) -> None:
        self.encode = encode
        self.encoded: dict[str, Array] | None = None

    def _opened(self) -> dict[str, Array]:
        with _OPENING:
            if self.encoded is None:
                self.encoded = self.encode()
        return self.encoded

    def __getitem__(self, name: str) -> Array:
        return self._opened()[name]

    def __setitem__(self, name: str, array: Array) -> None:
        self._opened()[name] = array

    def __delitem__(self, name: str) -> None:
        del self._opened()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._opened())

    def __len__(self) -> int:
        return len(self._opened())

    def __repr__(self) -> str:
        return repr(self._opened())

    def keys(self) -> KeysView[str]:
        return self._opened().keys()

    def values(self) -> ValuesView[Array]:
        return self._opened().values()

    def items(self) -> ItemsView[str, Array]:
        return self._opened().items()

    def copy(self) -> dict[str, Array]:
        return self._opened().copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self._opened(),)

    def __deepcopy__(self, memo: dict[int, Any]) -> MutableMapping[str, Array]:
        return _Arrays(self.encode) if self.encoded is None else deepcopy(self.encoded, memo)


def deferred(encode: Encode) -> ArrayRecord:
    """`encode` must always give the same arrays, and new objects each time."""
    record = ArrayRecord()
    vars(record)["_data"] = _Arrays(encode)
    return record


def unopened(record: ArrayRecord) -> Encode | None:
    """Return what a record was deferred with, if nothing can have changed it since."""
    arrays = vars(record)["_data"]
    return arrays.encode if isinstance(arrays, _Arrays) and arrays.encoded is None else None
