"""The arithmetic of Flower's robust strategies, without their messages.

Flower computes in the type that it is given, and float32 overflows and cancels. It gets float64.
"""

from functools import cache

import numpy as np
from flwr.app import ArrayRecord, RecordDict
from flwr.serverapp.strategy.fedtrimmedavg import trim_mean
from flwr.serverapp.strategy.multikrum import select_multikrum
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from fedmeta.core.arrays import Floats

_thread_pools = cache(ThreadpoolController)  # finding the libraries takes milliseconds


def trimmed_mean(rows: Floats, cut: int) -> NDArray[np.float64]:
    """Average each column without its `cut` least and `cut` greatest values."""
    # Flower rounds share * count down, so cut / count itself could come to one too few.
    return trim_mean(rows.astype(np.float64), (cut + 0.25) / len(rows))


def best_by_krum(rows: Floats, attackers: int, count: int) -> list[int]:
    """Return the `count` rows of least Krum score."""
    records = [RecordDict({"arrays": ArrayRecord([row.astype(np.float64)])}) for row in rows]
    # The thread count changes a product's last bits, and those break ties.
    with _thread_pools().limit(limits=1, user_api="blas"):
        chosen = {id(record) for record in select_multikrum(records, attackers, count)}
    return [row for row, record in enumerate(records) if id(record) in chosen]
