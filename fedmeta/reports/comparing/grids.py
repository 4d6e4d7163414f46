"""Pooling seeds into cells, and laying the cells out as attacks against defences."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import NamedTuple

from scipy.special import stdtrit

from fedmeta.attacks.base import ATTACKS
from fedmeta.federation.defenses.mean import WeightedMean
from fedmeta.reports.comparing.labels import Place, places
from fedmeta.reports.comparing.observations import Observation
from fedmeta.reports.comparing.survival import Survival, median_survival
from fedmeta.reports.names import dataset_label, is_untargeted


class Mean(NamedTuple):
    value: float
    seeds: int
    interval: tuple[float, float] | None


def over_seeds(shares: Sequence[float]) -> Mean:
    """Student's 95% interval. Without any spread it would have no width, so then there is none."""
    mean, seeds = fmean(shares), len(shares)
    if len(set(shares)) == 1:
        return Mean(shares[0], seeds, None)
    reach = float(stdtrit(seeds - 1, 0.975)) * stdev(shares) / math.sqrt(seeds)
    return Mean(mean, seeds, (max(mean - reach, 0.0), min(mean + reach, 1.0)))


@dataclass(frozen=True)
class Cell:
    """Runs that differ in their seed alone."""

    place: Place
    seeds: list[Observation]

    def mean(self, measure: str) -> Mean | None:
        if measure.startswith("backdoor") and is_untargeted(self.seeds[0].config):
            return None
        shares = [share for each in self.seeds if (share := each.shares[measure]) is not None]
        return over_seeds(shares) if shares else None

    @property
    def followed(self) -> int:
        """The seeds whose backdoor was measured through benign rounds."""
        return sum(each.planted is not None for each in self.seeds)

    @property
    def survivals(self) -> list[Survival]:
        return [each.survival for each in self.seeds if each.survival]

    @property
    def survival(self) -> Survival | None:
        return median_survival(self.survivals) if self.survivals else None


@dataclass(frozen=True)
class Grid:
    title: str  # what sets it apart from the other grids; empty if there are none
    rows: list[str]
    columns: list[str]
    cells: dict[tuple[str, str], Cell]

    @property
    def dataset(self) -> str:
        labels = (dataset_label(cell.seeds[0].config) for cell in self.cells.values())
        return "; ".join(dict.fromkeys(labels))


def make_cells(observations: Sequence[Observation]) -> list[Cell]:
    pooled = defaultdict(list)
    for place, each in zip(places([o.settings for o in observations]), observations, strict=True):
        pooled[place].append(each)
    return [
        Cell(place, sorted(runs, key=lambda o: o.config.seed)) for place, runs in pooled.items()
    ]


def make_grids(cells: Sequence[Cell]) -> list[Grid]:
    """Each setting gets a grid, or a row where its grid would be a single row or column."""
    attacks = _controls_first(cell.place.attack for cell in cells)
    defenses = _controls_first(cell.place.defense for cell in cells)
    folded = len(attacks) == 1 or len(defenses) == 1
    by_title: dict[str, dict[tuple[str, str], Cell]] = {}
    if not folded:
        by_title = {cell.place.setting: {} for cell in cells}
    for cell in sorted(cells, key=lambda cell: attacks.index(cell.place.attack)):
        setting, attack, defense = cell.place
        row = f"{attack}, {setting}" if folded and setting else attack
        by_title.setdefault("" if folded else setting, {})[row, defense] = cell
    grids = []
    for title, placed in by_title.items():
        rows, columns = zip(*placed, strict=True)
        present = [defense for defense in defenses if defense in columns]
        grids.append(Grid(title, list(dict.fromkeys(rows)), present, placed))
    return grids


def _controls_first(labels: Iterable[str]) -> list[str]:
    controls = [WeightedMean.name, *(name for name, kind in ATTACKS.items() if not kind.is_hostile)]
    return sorted(dict.fromkeys(labels), key=lambda each: each.partition(" ")[0] not in controls)
