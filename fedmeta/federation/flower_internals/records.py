"""Decoding Flower's arrays on any thread."""

import threading
from typing import Any

import numpy as np
from flwr.app import ArrayRecord
from numpy.typing import NDArray

# NumPy parses an array's header with `ast`, which two threads cannot use at once in some
# releases of Python 3.11 and 3.12: it raises "AST constructor recursion depth mismatch".
DECODING = threading.Lock()


def decoded(record: ArrayRecord) -> dict[str, NDArray[Any]]:
    try:
        with DECODING:
            return {name: np.asarray(array.numpy()) for name, array in record.items()}
    except Exception as error:  # NumPy has many ways to fail on a false header
        raise ValueError(f"an array cannot be decoded ({error})") from error
