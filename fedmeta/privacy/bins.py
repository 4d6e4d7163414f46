"""Counting rows in public bins."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedmeta.core.series import is_missing
from fedmeta.privacy import checks
from fedmeta.privacy.categorical import MOST_CATEGORIES
from fedmeta.privacy.errors import PrivacyError
from fedmeta.privacy.values import array_of, column, flat


def tally(
    values: Any, *, edges: Any, categories: Any, rest: bool
) -> tuple[list[int], dict[str, Any]]:
    """Return the true counts, and the public facts: the number of rows, and the bins."""
    if (edges is None) == (categories is None):
        raise PrivacyError("A histogram needs either edges or categories, and not both.")
    if edges is not None:
        public, bins = "edges", _edges(edges)
        size = len(bins) - 1
        numbers = column("values", values, nan=True)
        codes = np.where(np.isnan(numbers), size, np.searchsorted(bins[1:-1], numbers, "right"))
    else:
        public, bins = "categories", _categories(categories)
        size = len(bins)
        labels = flat("values", array_of("values", values, object))
        codes = _among(labels, bins)
        if not rest and not all(map(is_missing, labels[codes == size])):
            raise PrivacyError("A value is in no category. List more of them, or give rest=True.")
    counts = np.bincount(codes, minlength=size + 1).tolist()
    return counts[: size + rest], {"rows": len(codes), public: bins, "rest": rest}


def _edges(edges: Any) -> list[Any]:
    numbers = column("edges", edges)
    checks.whole("The number of bins", len(numbers) - 1, 1, MOST_CATEGORIES)
    if not (numbers[1:] > numbers[:-1]).all():
        raise PrivacyError("edges must rise, each above the one before.")
    return list(numbers.tolist())


def _categories(categories: Any) -> list[Any]:
    given = flat("categories", array_of("categories", categories, object))
    checks.whole("The number of categories", len(given), 1, MOST_CATEGORIES)
    plain = [each.item() if isinstance(each, np.generic) else each for each in given]
    if not all(isinstance(each, str | int) for each in plain) or len(set(plain)) < len(plain):
        raise PrivacyError("categories must be texts or integers, each listed once.")
    return plain


def _among(values: NDArray[Any], categories: list[Any]) -> NDArray[np.intp]:
    places = {category: place for place, category in enumerate(categories)}
    try:
        return np.array([places.get(each, len(places)) for each in values])
    except TypeError:
        raise PrivacyError("values must hold one text or number for each row.") from None
