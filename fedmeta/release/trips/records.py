"""Real trips as indices of travellers, stations and time slots."""

from datetime import datetime
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedmeta.core import series
from fedmeta.core.errors import DataError
from fedmeta.release.synthetic.variables import Indices, as_column, factorize

SLOTS = 48  # the hour, plus 24 at weekends
FEWEST_TRIPS = 5


class Records:
    """The complete trips of the ids that made enough of them.

    Attributes:
        ids, stations: The sorted labels of the travellers and stations that are kept.
        who: Each trip's index in `ids`. Shape (trips,).
        places: Its origin and destination, as indices in `stations`. Shape (2, trips).
        slots: The time slots of its start and end. Shape (2, trips).
        incomplete: How many trips were left out for a missing value.
        rare_ids: How many ids were left out for too few trips.
    """

    def __init__(
        self,
        ids: ArrayLike,
        origins: ArrayLike,
        destinations: ArrayLike,
        starts: ArrayLike,
        ends: ArrayLike,
    ) -> None:
        ids, origins, destinations, starts, ends = series.aligned(
            ids, origins, destinations, starts, ends
        )
        people, (who,) = factorize([as_column("ids", ids)])
        stations, places = factorize(
            [as_column("origins", origins), as_column("destinations", destinations)]
        )
        slots = [_slots("starts", starts), _slots("ends", ends)]
        if len({len(each) for each in (who, *places, *slots)}) > 1:
            raise DataError("The columns differ in length. Give each one value for every trip.")
        complete = np.min(slots, axis=0) >= 0
        for labels, codes in ((people, who), *((stations, each) for each in places)):
            if labels[-1] is None:
                complete &= codes < len(labels) - 1
        counts = np.bincount(who[complete], minlength=len(people))
        used = complete & (counts >= FEWEST_TRIPS)[who]
        if np.count_nonzero(counts >= FEWEST_TRIPS) < 2:
            raise DataError(
                f"Fewer than two ids have {FEWEST_TRIPS} complete trips. "
                "Check that the id names a traveller, and not a trip."
            )
        kept, self.who = np.unique(who[used], return_inverse=True)
        visited, inverse = np.unique(np.array(places)[:, used], return_inverse=True)
        self.ids = [people[index] for index in kept]
        self.stations = [stations[index] for index in visited]
        self.places: Indices = inverse.reshape(2, -1)
        self.slots: Indices = np.array(slots)[:, used]
        self.incomplete = int((~complete).sum())
        self.rare_ids = int(np.count_nonzero(counts)) - len(kept)


def _slots(name: str, values: ArrayLike) -> Indices:
    """Return each time's slot, or -1 where it is missing."""
    times = np.asarray(values)
    if times.dtype.kind != "M":
        labels, (codes,) = factorize([as_column(name, values)])
        times = _parsed(name, labels)[codes]
    if times.ndim != 1:
        raise DataError(f"{name} must be one-dimensional.")
    hours = times.astype("datetime64[h]").astype(np.int64)
    weekend = (hours // 24 + 3) % 7 >= 5  # day 0 was a Thursday
    return np.where(np.isnat(times), -1, hours % 24 + 24 * weekend)


def _parsed(name: str, labels: list[Any]) -> NDArray[np.datetime64]:
    try:
        # NumPy would move a time with an offset to UTC, and the local hour is what matters.
        local = [
            None if each is None else datetime.fromisoformat(str(each)).replace(tzinfo=None)
            for each in labels
        ]
    except ValueError as error:
        raise DataError(
            f"{name} must be datetimes, or text such as 2024-01-31 08:15. {error}."
        ) from None
    return np.array(local, "datetime64[m]")
