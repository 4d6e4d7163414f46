"""Batches as training takes them: images with their targets, as tensors or as stored arrays."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby, islice
from operator import itemgetter
from typing import Any, TypeVar

from fedmeta.core.workers import raise_if_stopped

Item = TypeVar("Item")
Pair = tuple[Any, Any]

BATCHES_AT_ONCE = 25
_VALUES_AT_ONCE = 2**22


def batches_at_once(values: int) -> int:
    """Return how many batches to hold in memory, if the images of each have so many values."""
    return max(_VALUES_AT_ONCE // max(values, 1), 1)


def chunks(
    batches: Iterable[Item], most: int, images: Callable[[Any], Any] = itemgetter(0)
) -> Iterator[list[Item]]:
    """Yield runs of `most` batches of one shape, or of fewer if they are large.

    The kernels take a run in one call. Between two, a worker can stop or change task.
    """
    for shape, alike in groupby(batches, lambda batch: images(batch).shape):
        while chunk := list(islice(alike, min(most, batches_at_once(math.prod(shape))))):
            raise_if_stopped()
            yield chunk
