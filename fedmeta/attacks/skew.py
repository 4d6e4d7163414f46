"""An attacker who knows `sanitize` and its probes, though not a client's seed or images."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from fedmeta.attacks.base import Attack, Turn
from fedmeta.attacks.boosted import boosted
from fedmeta.attacks.settings import AttackSettings
from fedmeta.core.arrays import Floats
from fedmeta.core.settings import setting
from fedmeta.learning.algorithms.base import Trainer


@dataclass
class Skew(Attack):
    name = "skew"
    about = "skews the whole embedding toward its backdoor, so that a copy keeps some of it"

    skew: float = setting(0.5, "The share of the skew that the embedding takes.", (0, 1))
    skew_steps: int = setting(1500, "The steps in which it is planted.", (1, 1_000_000))

    def update(self, turn: Turn) -> Floats:
        return boosted(turn.trained_once(partial(self._change, turn)), turn.boost)

    def _change(self, turn: Turn) -> Floats:
        from fedmeta.attacks.searches.aims import repeatable
        from fedmeta.attacks.searches.skew import skewed_network

        with repeatable(turn):
            network = skewed_network(turn, self.skew, self.skew_steps)
        return turn.change_to(network)

    @classmethod
    def problems(cls, settings: AttackSettings, algorithm: type[Trainer]) -> Iterator[str]:
        if not settings.retrain:
            yield "attack=skew trains on each round's model, so it needs attack.retrain=true."
