"""From real trips to communities, their walkers, and the checks on those."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from fedmeta.core.arrays import Rng
from fedmeta.core.errors import DataError, FedmetaError
from fedmeta.privacy.checks import whole
from fedmeta.release.synthetic.disclosure import Verdict
from fedmeta.release.synthetic.notice import Marked, SyntheticColumns
from fedmeta.release.synthetic.smoothing import smoothed
from fedmeta.release.synthetic.variables import Indices, Reals, generator
from fedmeta.release.trips import lda
from fedmeta.release.trips.records import SLOTS, Records
from fedmeta.tables import limits
from fedmeta.tables.errors import listed, quoted
from fedmeta.transparency.pooling import MIN_PEOPLE

MODELS = ("spatial", "temporal", "spatio-temporal")
MOST_COMMUNITIES = 50
CHECKED = 1000  # walkers, and real ids, in each community: comparing all pairs would be quadratic
_PAIRS_AT_ONCE = 2_000_000


@dataclass(frozen=True, repr=False)
class Community(Marked):
    """A community, and the checks on up to 1,000 of its walkers.

    Attributes:
        members: The real ids in it.
        edges: The pairs of stations that its walkers may travel between.
        rare_edges: Those of them that fewer than 5 members have used.
        accuracy: The share of walkers that the frozen model assigns to this community.
        jaccard: The mean of each walker's highest Jaccard similarity with a real id's stations.
        identical: The share of walkers with exactly the stations of a real id.
        real_jaccard, real_identical: The same for members, each against the other real ids.
        similarities, real_similarities: The values behind these four.
        stations, real_stations: Each station's share of the walkers' and the members' visits.
    """

    members: int
    edges: int
    rare_edges: int
    accuracy: float
    jaccard: float
    identical: float
    real_jaccard: float
    real_identical: float
    similarities: Reals = field(repr=False)
    real_similarities: Reals = field(repr=False)
    stations: Reals = field(repr=False)
    real_stations: Reals = field(repr=False)


@dataclass(frozen=True, repr=False)
class SyntheticTrips(Marked):
    """Synthetic trips. They are not differentially private, and only `trips` is for release.

    Attributes:
        trips: The columns `walker`, `community`, `origin`, `destination`, `day` and `hour`.
        communities: From the largest, which is number 1.
        membership: Each real id's community.
        incomplete: The real trips that were left out for a missing value.
        rare_ids: The real ids that were left out for having fewer than 5 trips.
    """

    model: str
    trips: SyntheticColumns
    communities: list[Community] = field(repr=False)
    membership: dict[Any, int] = field(repr=False)
    incomplete: int
    rare_ids: int

    @property
    def verdict(self) -> Verdict:
        """Hand the trips out only if `verdict.publishable`."""
        if not (rare := sum(each.rare_edges for each in self.communities)):
            return Verdict([])
        disclosure = (
            f"Walkers can take {rare:,} routes that fewer than {MIN_PEOPLE} ids of their community "
            f"take, which can single those out. Give --min-ids {MIN_PEOPLE} or more."
        )
        return Verdict([disclosure])


def synthesize(
    *,
    ids: ArrayLike,
    origins: ArrayLike,
    destinations: ArrayLike,
    starts: ArrayLike,
    ends: ArrayLike | None = None,
    communities: int,
    model: str = "spatio-temporal",
    walkers: int = 1000,
    min_ids: int = MIN_PEOPLE,
    restarts: int = 8,
    seed: int | None = None,
) -> SyntheticTrips:
    """Find communities of travellers, and walk each one's graph. Not differentially private.

    Args:
        ids, origins, destinations: Each trip's traveller and stations, as any labels.
        starts, ends: Its local times, as datetimes or ISO text. `ends` defaults to `starts`.
        communities: How many to find.
        model: What tells them apart: `spatial`, `temporal` or `spatio-temporal`.
        walkers: The synthetic travellers in each community.
        min_ids: Leave out an edge, or an hour, that fewer of a community's members use.
        restarts: How many fits to choose the likeliest from.
        seed: For a repeatable result. Keep it as secret as the trips.
    """
    if model not in MODELS:
        raise FedmetaError(f"There is no model {quoted(model)}. Choose {listed(MODELS)}.")
    communities = whole("communities", communities, 1, MOST_COMMUNITIES)
    walkers = whole("walkers", walkers, 1, limits.ROWS)
    min_ids = whole("min_ids", min_ids, 1, limits.ROWS)
    restarts, rng = whole("restarts", restarts, 1, 100), generator(seed)
    real = Records(ids, origins, destinations, starts, starts if ends is None else ends)
    # No community's trips are known yet, but the mean refuses most of what is too large at once.
    _check_size(walkers * communities * len(real.who) // len(real.ids))

    spatial, temporal = (real.places.ravel(), len(real.stations)), (real.slots.ravel(), SLOTS)
    words = {"spatial": [spatial], "temporal": [temporal]}.get(model, [spatial, temporal])
    topics = lda.fit(np.tile(real.who, 2), words, communities, restarts, rng)
    sizes = np.bincount(topics.theta.argmax(axis=1), minlength=communities)
    if not sizes.all():
        raise DataError(
            f"Only {np.count_nonzero(sizes)} of the {communities} communities have members. "
            "Ask for fewer, or for another model."
        )
    order = np.argsort(-sizes, kind="stable")
    home, emission = order.argsort()[topics.theta.argmax(axis=1)], topics.emissions[0][:, order]
    counts = np.bincount(real.who)
    lengths = [_lengths(counts[home == index], walkers, rng) for index in range(communities)]
    _check_size(int(np.sum(lengths)))

    sets, parts, checks = station_sets(real.who, real.places, len(real.stations)), [], []
    for index, length in enumerate(lengths):
        theirs = home[real.who] == index
        graph = Graph(real.who[theirs], real.places[:, theirs], len(real.stations), min_ids)
        if not graph.edges:
            raise DataError(
                f"In community {index + 1}, no edge is used by {min_ids:,} ids. "
                "Ask for fewer communities, or merge nearby stations."
            )
        who, places = np.repeat(np.arange(walkers), length), graph.walk(length, rng)
        shared = _shared_slots(real.who[theirs], real.slots[0, theirs], min_ids)
        slots = rng.choice(shared, len(who))
        slots = slots[np.lexsort((slots, who))]
        parts.append(np.array([who + index * walkers, np.full(len(who), index), *places, slots]))

        first = who < CHECKED
        who, places, slots = who[first], places[:, first], slots[first]
        seen = slots[None] if model == "temporal" else places
        assigned = lda.assign(np.tile(who, len(seen)), seen.ravel(), emission)
        accuracy = float((assigned == index).mean())
        members = rng.permutation(np.flatnonzero(home == index))
        checks.append(_checked(real, sets, members, graph, who, places, accuracy))
    membership = dict(zip(real.ids, (home + 1).tolist(), strict=True))
    trips = _columns(np.hstack(parts), real)
    return SyntheticTrips(model, trips, checks, membership, real.incomplete, real.rare_ids)


class Graph:
    """Directed edges between stations, weighted by their trips.

    Args:
        who: Each trip's traveller. Shape (trips,).
        places: Its origin and destination. Shape (2, trips).
        stations: The number of stations.
        min_ids: Leave out an edge that fewer travellers use.
    """

    def __init__(self, who: Indices, places: Indices, stations: int, min_ids: int) -> None:
        edges, edge = np.unique(places[0] * stations + places[1], return_inverse=True)
        users = np.bincount(np.unique(who * len(edges) + edge) % len(edges))
        self.edges = int((users >= min_ids).sum())
        self.rare_edges = int(((users >= min_ids) & (users < MIN_PEOPLE)).sum())
        # An edge is listed once for each trip, so a uniform pick is in proportion to weight.
        kept = np.sort(edges[edge[users[edge] >= min_ids]])
        self._trips = np.array(np.divmod(kept, stations))
        self._outgoing = np.bincount(self._trips[0], minlength=stations)
        self._first = self._outgoing.cumsum() - self._outgoing

    def walk(self, lengths: Indices, rng: Rng) -> Indices:
        """Return the origins and destinations of one walker after another. Shape (2, trips)."""
        picked = np.empty(lengths.sum(), np.intp)
        starts, total = lengths.cumsum() - lengths, self._trips.shape[1]
        picked[starts] = rng.integers(total, size=len(starts))
        active = np.arange(len(lengths))
        for step in range(1, int(lengths.max())):
            active = active[lengths[active] > step]
            here = self._trips[1, picked[starts[active] + step - 1]]
            ways = self._outgoing[here]
            # At a dead end the walker starts afresh, from any trip.
            low = np.where(ways, self._first[here], 0)
            picked[starts[active] + step] = low + rng.integers(np.where(ways, ways, total))
        return self._trips[:, picked]


def _shared_slots(who: Indices, slots: Indices, min_ids: int) -> Indices:
    """Return the trips' start times, without the hours at which few travellers start.

    If every hour is that rare, all hours of the week's two kinds of day are equally likely.
    """
    users = np.bincount(np.unique(who * SLOTS + slots) % SLOTS, minlength=SLOTS)
    shared = slots[users[slots] >= min_ids]
    return shared if len(shared) else np.arange(SLOTS)


def _lengths(counts: Indices, walkers: int, rng: Rng) -> Indices:
    """Draw each walker's number of trips. Smoothing hides the count of an unusual traveller."""
    real = counts.astype(np.float64)
    return smoothed(rng.choice(real, walkers), real, rng).round().astype(np.intp)


def _check_size(trips: int) -> None:
    if trips > limits.ROWS:
        raise DataError(
            f"The walkers would make about {trips:,} trips, and the limit is {limits.ROWS:,}. "
            "Ask for fewer walkers."
        )


def _checked(
    real: Records,
    sets: Any,
    members: Indices,
    graph: Graph,
    who: Indices,
    places: Indices,
    accuracy: float,
) -> Community:
    stations = len(real.stations)
    walked = highest_jaccard(station_sets(who, places, stations), sets)
    baseline = highest_jaccard(sets[members[:CHECKED]], sets, members[:CHECKED])
    visits = real.places[:, np.isin(real.who, members)]
    return Community(
        members=len(members),
        edges=graph.edges,
        rare_edges=graph.rare_edges,
        accuracy=accuracy,
        jaccard=float(walked.mean()),
        identical=float((walked == 1).mean()),
        real_jaccard=float(baseline.mean()),
        real_identical=float((baseline == 1).mean()),
        similarities=walked,
        real_similarities=baseline,
        stations=np.bincount(places.ravel(), minlength=stations) / places.size,
        real_stations=np.bincount(visits.ravel(), minlength=stations) / visits.size,
    )


def station_sets(who: Indices, places: Indices, stations: int) -> Any:
    """Return a sparse matrix with 1 where a traveller has been to a station."""
    visits = (np.ones(places.size, np.float32), (np.tile(who, 2), places.ravel()))
    return sparse.csr_array(visits, (int(who.max()) + 1, stations)).sign()


def highest_jaccard(sets: Any, real: Any, own: Indices | None = None) -> Reals:
    """Return each set's highest Jaccard similarity with a real one, other than its row in `own`."""
    sizes, highest = np.diff(real.indptr)[:, None], []
    step = max(_PAIRS_AT_ONCE // max(real.shape), 1)
    for start in range(0, sets.shape[0], step):
        part = sets[start : start + step]
        shared = (real @ part.toarray().T).astype(np.float64)
        similarity = shared / (sizes + np.diff(part.indptr) - shared)
        if own is not None:
            similarity[own[start : start + step], np.arange(part.shape[0])] = 0
        highest.append(similarity.max(axis=0))
    return np.concatenate(highest)


def _columns(coded: Indices, real: Records) -> SyntheticColumns:
    walker, community, origin, destination, slot = coded
    stations = np.fromiter(real.stations, object, len(real.stations))
    return SyntheticColumns(
        walker=walker + 1,
        community=community + 1,
        origin=stations[origin],
        destination=stations[destination],
        day=np.array(["weekday", "weekend"], object)[slot // 24],
        hour=slot % 24,
    )
