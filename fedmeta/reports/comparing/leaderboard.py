"""Defences ranked by the attack that does best against each, beside the gain that each keeps."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

from fedmeta.adapters.base import Role
from fedmeta.attacks.settings import TARGET_KEYS
from fedmeta.core.files import Json
from fedmeta.reports.comparing.adapters import Reading, readings_of
from fedmeta.reports.comparing.observations import Observation
from fedmeta.reports.gain import gain_kept
from fedmeta.reports.names import dataset_label, is_hostile, is_untargeted

# An attack counts if, with no defence, it reaches this success on drawings, or this lead over the
# clean model on photographs, and costs at most this much accuracy.
LEAST_SUCCESS, LEAST_LEAD, MOST_COST = 0.8, 0.3, 0.02
UNDEFENDED = "no defence"

_SUCCESS = "backdoor_heldout"
_ROUNDING = 1e-9

BySeed = dict[int, Json]  # a summary's rows


class Threat(NamedTuple):
    """What an attack does with no defence, as means over the seeds."""

    success: float
    clean: float  # the clean model's success
    cost: float  # in accuracy
    counts: bool


@dataclass(frozen=True)
class Standing:
    defense: str
    success: dict[str, float]  # by attack; it lacks those that were not measured on every seed
    # These are None unless it has met every attack that counts.
    worst: str | None = None  # the attack with the most success
    # The most by which success exceeds the same defence's on the clean model, if that is known.
    lead: float | None = None
    accuracy: float | None = None
    gain_kept: float | None = None
    beaten_by: Sequence[str] = ()  # the defences that are better on both axes

    @property
    def worst_success(self) -> float | None:
        return None if self.worst is None else self.success[self.worst]

    @property
    def point(self) -> tuple[float, float] | None:
        """The gain kept and the worst-case success."""
        if self.gain_kept is None or self.worst_success is None:
            return None
        return self.gain_kept, self.worst_success


@dataclass(frozen=True)
class Leaderboard:
    title: str  # what sets it apart from the others; empty if there are none
    dataset: str
    drawings: bool
    seeds: int
    attacks: dict[str, Threat]
    standings: list[Standing]  # the lowest worst case first

    def rows(self) -> Iterator[Json]:
        for each in self.standings:
            yield {
                "setting": self.title,
                "defense": each.defense,
                "seeds": self.seeds,
                "worst_success": each.worst_success,
                "worst_attack": each.worst,
                "over_clean": each.lead,
                "accuracy": each.accuracy,
                "gain_kept": each.gain_kept,
                "beaten_by": "; ".join(each.beaten_by),
            }


def leaderboards(observations: Sequence[Observation]) -> list[Leaderboard]:
    """Return one for each setting with two or more backdoors, a defence and a client alone."""
    settings = defaultdict(list)
    for each in readings_of(_pooling_targets(observations)):
        config = each.observation.config
        if is_hostile(config) and not is_untargeted(config):
            settings[each.place.setting].append(each)
    made = (_Ranking(some).leaderboard(title) for title, some in settings.items())
    return [each for each in made if each]


def _pooling_targets(observations: Sequence[Observation]) -> Sequence[Observation]:
    """Where each seed has one target of its own, that sets no leaderboard apart."""
    aims = {(e.config.seed, repr([*map(e.settings.get, TARGET_KEYS)])) for e in observations}
    if len(aims) > len(dict(aims)):
        return observations
    return [replace(e, settings=e.settings | dict.fromkeys(TARGET_KEYS)) for e in observations]


class _Ranking:
    def __init__(self, readings: Sequence[Reading]) -> None:
        self.config = readings[0].observation.config
        self.drawings = self.config.data.drawings is not False
        self.cells: dict[str, dict[str, BySeed]] = defaultdict(lambda: defaultdict(dict))
        # The clean model's rows, by defence and then by the attack whose trigger it meets.
        self.baselines: dict[str, dict[str, BySeed]] = defaultdict(lambda: defaultdict(dict))
        self.controls: set[str] = set()
        for each in readings:
            config, attack = each.observation.config, each.place.attack
            if each.is_judged:
                self.cells[_name(each)][attack][config.seed] = each.row
                self.controls |= {_name(each)} if each.role == Role.CONTROL else set()
            elif each.is_baseline:
                self.baselines[_name(each)][attack][config.seed] = each.row
        self.clean = self.baselines[UNDEFENDED]
        self.shared = {
            attack: rows
            for attack, rows in self.cells.get(UNDEFENDED, {}).items()
            if rows.keys() <= self.clean[attack].keys()
        }
        self.threats = {attack: self._threat(attack) for attack in self.shared}

    def leaderboard(self, title: str) -> Leaderboard | None:
        has_defence = bool(self.cells.keys() - {UNDEFENDED, *self.controls})
        if len(self.threats) < 2 or not (self.controls and has_defence):
            return None
        found = [self._standing(name) for name in self.cells]
        ranked = [
            replace(each, beaten_by=[other.defense for other in found if _beats(other, each)])
            for each in sorted(found, key=lambda e: (e.worst is None, e.worst_success or 0))
        ]
        seeds = min(map(len, self.shared.values()))
        dataset = dataset_label(self.config)
        return Leaderboard(title, dataset, self.drawings, seeds, self.threats, ranked)

    def _threat(self, attack: str) -> Threat:
        shared, clean = self.shared[attack], self.clean[attack]
        success, natural = (self._mean(rows, attack, _SUCCESS) for rows in (shared, clean))
        cost = self._mean(clean, attack, "accuracy") - self._mean(shared, attack, "accuracy")
        least = LEAST_SUCCESS if self.drawings else natural + LEAST_LEAD
        counts = success >= least - _ROUNDING and cost <= MOST_COST + _ROUNDING
        return Threat(success, natural, cost, counts)

    def _standing(self, name: str) -> Standing:
        cells = self.cells[name]
        met = [
            attack for attack, rows in self.shared.items() if rows.keys() <= cells[attack].keys()
        ]
        success = {attack: self._mean(cells[attack], attack, _SUCCESS) for attack in met}
        counting = [attack for attack, threat in self.threats.items() if threat.counts]
        standing = Standing(name, success)
        if not counting or set(counting) - set(met):
            return standing
        gains = [self._gain(cells[e][seed], e, seed) for e in counting for seed in self.shared[e]]
        clear = [each for each in gains if each is not None]
        return replace(
            standing,
            worst=max(counting, key=success.__getitem__),
            lead=self._lead(name, {attack: success[attack] for attack in counting}),
            accuracy=fmean(self._mean(cells[each], each, "accuracy") for each in counting),
            gain_kept=fmean(clear) if len(clear) == len(gains) else None,
        )

    def _lead(self, name: str, success: dict[str, float]) -> float | None:
        clean = self.baselines[name]
        if not all(self.shared[attack].keys() <= clean[attack].keys() for attack in success):
            return None
        return max(share - self._mean(clean[e], e, _SUCCESS) for e, share in success.items())

    def _gain(self, row: Json, attack: str, seed: int) -> float | None:
        """A server's rule, too, is measured from the client alone to the model with no defence."""
        controls = [found for e in self.controls if (found := self.cells[e][attack].get(seed))]
        alone = max(controls, key=lambda each: each["accuracy"], default=None)
        return gain_kept(alone, self.shared[attack][seed], row) if alone else None

    def _mean(self, rows: BySeed, attack: str, measure: str) -> float:
        """Average over the seeds on which the attack was measured with no defence."""
        return fmean(rows[seed][measure] for seed in self.shared[attack])


def _name(reading: Reading) -> str:
    """Name a server's rule, a client's adapter, or the two together."""
    config, is_control = reading.observation.config, reading.role == Role.CONTROL
    parts = [reading.place.defense] * (config.defended and not is_control)
    parts += [reading.label] * (reading.row["adapter"] != config.plain_adapter)
    return " + ".join(parts) or UNDEFENDED


def _beats(first: Standing, second: Standing) -> bool:
    if not (first.point and second.point):
        return False
    return first.point[0] > second.point[0] and first.point[1] < second.point[1]
