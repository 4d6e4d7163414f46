"""Latent Dirichlet allocation with travellers as documents and communities as topics.

Each end of a trip is an event with one topic, which emits its station (spatial), its time slot
(temporal) or both. The fit is by collapsed variational Bayes of order zero (CVB0).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from fedmeta.core.arrays import Rng
from fedmeta.core.errors import DataError
from fedmeta.release.synthetic.variables import Indices, Reals, row_codes

ALPHA, BETA = 0.1, 0.01
SWEEPS, ROUNDS = 60, 50
MOST_ENTRIES = 40_000_000  # distinct events times topics

Words = tuple[Indices, int]  # each event's word, and the size of the vocabulary


@dataclass(frozen=True)
class Topics:
    """A fitted model.

    Attributes:
        theta: Each document's share of each topic. Shape (documents, topics).
        emissions: For each vocabulary, each topic's distribution. Shape (words, topics).
        log_likelihood: Of all the events.
    """

    theta: Reals
    emissions: list[Reals]
    log_likelihood: float


def fit(
    documents: Indices, vocabularies: Sequence[Words], topics: int, restarts: int, rng: Rng
) -> Topics:
    """Return the likeliest of several fits, since one often ends in a poor optimum."""
    events = _Events(documents, vocabularies)
    if len(events.counts) * topics > MOST_ENTRIES:
        raise DataError(
            f"{len(events.counts):,} distinct events in {topics} communities pass the limit of "
            f"{MOST_ENTRIES:,} for their product. Ask for fewer communities, or give fewer trips."
        )
    fits = (_fit_once(events, topics, rng) for _ in range(restarts))
    return max(fits, key=lambda each: each.log_likelihood)


def assign(documents: Indices, words: Indices, emission: Reals) -> Indices:
    """Return the main topic of each new document, under a frozen model."""
    events = _Events(documents, [(words, len(emission))])
    chances = emission[events.indices[1]]
    theta = np.ones((events.sums[0].shape[0], emission.shape[1]))
    for _ in range(ROUNDS):
        theta = ALPHA + events.sums[0] @ _normalized(theta[events.indices[0]] * chances)
    return np.asarray(theta.argmax(axis=1))


class _Events:
    """The distinct events: equal ones have equal soft counts, and are updated together.

    Attributes:
        indices: Each one's document, and then its word in each vocabulary.
        sums: For each of `indices`, the matrix that adds soft counts up by it.
    """

    def __init__(self, documents: Indices, vocabularies: Sequence[Words]) -> None:
        columns = [(documents, int(documents.max()) + 1), *vocabularies]
        codes = row_codes(column for column, _ in columns)
        _, first, counts = np.unique(codes, return_index=True, return_counts=True)
        self.counts = counts.astype(np.float64)
        self.indices = [column[first] for column, _ in columns]
        self.sums: list[Any] = [
            sparse.csc_array((self.counts, index, np.arange(len(first) + 1)), (size, len(first)))
            for index, (_, size) in zip(self.indices, columns, strict=True)
        ]


def _fit_once(events: _Events, topics: int, rng: Rng) -> Topics:
    soft = rng.dirichlet(np.ones(topics), len(events.counts))
    for _ in range(SWEEPS):
        soft = _sweep(events, soft)
    by_document, *by_word = (each @ soft for each in events.sums)
    theta = _normalized(by_document + ALPHA)
    emissions = [(each + BETA) / (each + BETA).sum(axis=0) for each in by_word]
    chances = theta[events.indices[0]]
    for emission, words in zip(emissions, events.indices[1:], strict=True):
        chances *= emission[words]
    return Topics(theta, emissions, float(events.counts @ np.log(chances.sum(axis=1))))


def _sweep(events: _Events, soft: Reals) -> Reals:
    """Update every event's soft counts at once. Subtracting `soft` leaves the event itself out."""
    by_document, *by_word = (each @ soft for each in events.sums)
    new = (by_document + ALPHA).take(events.indices[0], axis=0)
    new -= soft
    others = by_document.sum(axis=0) - soft
    for counts, words in zip(by_word, events.indices[1:], strict=True):
        factor = (counts + BETA).take(words, axis=0)
        factor -= soft
        factor /= others + len(counts) * BETA
        new *= factor
    return _normalized(new)


def _normalized(weights: Reals) -> Reals:
    weights /= (weights @ np.ones(weights.shape[1]))[:, None]  # faster than a sum along short rows
    return weights
