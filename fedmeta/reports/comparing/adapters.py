"""Adapters against attacks: every row that the runs measured, pooled over their seeds."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import NamedTuple

from fedmeta.adapters.base import Role, kind_of
from fedmeta.adapters.sanitizer import Sanitizer
from fedmeta.core.files import Json
from fedmeta.federation.defenses.base import DEFENSES
from fedmeta.federation.defenses.mean import WeightedMean
from fedmeta.reports.comparing.labels import Place, places, text_of
from fedmeta.reports.comparing.observations import Observation, adapter_of
from fedmeta.reports.gain import gain_kept
from fedmeta.reports.names import dataset_label, is_untargeted, role_of

MEASURES = {"accuracy": "Accuracy", "backdoor_heldout": "Success", "gain_kept": "Gain kept"}
_ROLES = [None, Role.BASELINE, Role.DEFENCE, Role.CONTROL]  # in the order of a table's rows


@dataclass(frozen=True)
class Reading:
    """One model of one run, under one adapter."""

    observation: Observation
    row: Json
    place: Place
    label: str  # the adapter, with those of its settings that vary
    gain_kept: float | None = None

    @property
    def is_judged(self) -> bool:
        return bool(self.row["model"] == self.observation.row["model"])

    @property
    def is_baseline(self) -> bool:
        """Whether it is the clean model's, by which the same adapter's success is judged."""
        return bool(self.row["model"] == "clean")

    @property
    def role(self) -> Role | None:
        return role_of(self.observation.config, self.row["adapter"])

    def value(self, measure: str) -> float | None:
        if measure == "backdoor_heldout" and is_untargeted(self.observation.config):
            return None
        return self.gain_kept if measure == "gain_kept" else float(self.row[measure])


class Spread(NamedTuple):
    mean: float
    deviation: float | None  # the sample's; None with one seed
    seeds: int


@dataclass(frozen=True)
class AdapterTable:
    title: str  # what sets it apart from the other tables; empty if there are none
    rows: list[str]
    columns: list[str]
    cells: dict[tuple[str, str], list[Reading]]

    def spread(self, row: str, column: str, measure: str) -> Spread | None:
        """None unless every seed has a value, since a mean of the others would flatter."""
        found = [each.value(measure) for each in self.cells.get((row, column), [])]
        values = [each for each in found if each is not None]
        if not values or len(values) < len(found):
            return None
        return Spread(fmean(values), stdev(values) if values[1:] else None, len(values))

    @property
    def seeds(self) -> int | None:
        """The number in each cell, if that is the same in all."""
        counts = set(map(len, self.cells.values()))
        return counts.pop() if len(counts) == 1 else None

    @property
    def compares_adapters(self) -> bool:
        return len({cell[0].label for cell in self.cells.values()}) > 1

    @property
    def dataset(self) -> str:
        configs = (cell[0].observation.config for cell in self.cells.values())
        return "; ".join(dict.fromkeys(map(dataset_label, configs)))


def readings_of(observations: Sequence[Observation]) -> list[Reading]:
    """Return each model, adapter and seed once, however many runs measured it."""
    placed = zip(observations, places([_shared(each) for each in observations]), strict=True)
    found = [(each, row, place) for each, place in placed for row in each.rows]
    labels = _labels([(row["adapter"], _own(each, row["adapter"])) for each, row, _ in found])
    by_seed: dict[tuple[Place, int], dict[tuple[str, str], Reading]] = defaultdict(dict)
    for (each, row, place), label in zip(found, labels, strict=True):
        reading = Reading(each, row, place, label)
        by_seed[place, each.config.seed].setdefault((row["model"], label), reading)
    return [reading for some in by_seed.values() for reading in _with_gains([*some.values()])]


def adapter_tables(readings: Sequence[Reading]) -> list[AdapterTable]:
    """Each setting and server defence gets a table, or a column where there is one attack."""
    folded = len({each.place.attack for each in readings}) == 1
    defended = len({each.place.defense for each in readings}) > 1
    tables: dict[str, dict[tuple[str, str], list[Reading]]] = defaultdict(lambda: defaultdict(list))
    for each in readings:
        setting, attack, defense = each.place
        apart = ", ".join(filter(None, [setting, f"defense={defense}" * defended]))
        column = ", ".join(filter(None, [attack, apart * folded]))
        cells = tables["" if folded else apart]
        if each.is_judged:
            cells[each.label, column].append(each)
        elif each.is_baseline and each.role != Role.CONTROL:
            cells[f"clean model, {each.label}", column].append(each)
    return [_table(title, dict(cells)) for title, cells in tables.items()]


def _table(title: str, cells: dict[tuple[str, str], list[Reading]]) -> AdapterTable:
    def rank(key: tuple[str, str]) -> tuple[bool, int]:
        return cells[key][0].is_judged, _ROLES.index(cells[key][0].role)

    rows, columns = [row for row, _ in sorted(cells, key=rank)], [column for _, column in cells]
    return AdapterTable(title, list(dict.fromkeys(rows)), list(dict.fromkeys(columns)), cells)


def _with_gains(readings: list[Reading]) -> list[Reading]:
    """Measure the judged model's rows from the best control to the model with no defence."""
    judged = [each for each in readings if each.is_judged]
    controls = [each.row for each in judged if each.role == Role.CONTROL]
    plain = [e.row for e in judged if e.row["adapter"] == e.observation.config.plain_adapter]
    if not (controls and plain):
        return readings
    alone, shared = (max(rows, key=lambda row: row["accuracy"]) for rows in (controls, plain))
    return [
        Reading(e.observation, e.row, e.place, e.label, gain_kept(alone, shared, e.row))
        if e.is_judged
        else e
        for e in readings
    ]


def _shared(each: Observation) -> Json:
    """Return the settings that shape the models and the episodes, and not any one adapter."""
    chosen = ("adapter", "algorithm.adapter")
    kept = {k: v for k, v in each.settings.items() if k not in chosen and not adapter_of(k)}
    is_local = DEFENSES[each.config.defense.name].adapter
    return kept | ({"defense": WeightedMean.name} if is_local else {})


def _own(each: Observation, adapter: str) -> Json:
    """Return an adapter's settings. Those that train a fresh network read the sanitizer's too."""
    sections = {adapter, Sanitizer.name} if issubclass(kind_of(adapter), Sanitizer) else {adapter}
    return {key: value for key, value in each.settings.items() if adapter_of(key) in sections}


def _labels(adapters: Sequence[tuple[str, Json]]) -> list[str]:
    taken = defaultdict(set)
    for name, settings in adapters:
        for key in settings:
            taken[name, key].add(text_of(settings, key))
    everyones = {name: [k for n, k in taken if n == name] for name, _ in taken}
    for name, settings in adapters:  # a setting that only some runs have is a difference too
        for key in everyones.get(name, []):
            taken[name, key].add(text_of(settings, key))

    def detail(name: str, settings: Json, key: str) -> str:
        short = "sha256" if key.startswith("eval.sha256.") else key.rpartition(f"{name}.")[2]
        return f"{short.removeprefix('eval.')}={text_of(settings, key)}"

    details = (
        ", ".join(detail(name, own, key) for key in own if len(taken[name, key]) > 1)
        for name, own in adapters
    )
    return [f"{n} ({d})" if d else n for (n, _), d in zip(adapters, details, strict=True)]
