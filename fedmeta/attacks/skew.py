"""An attacker who knows `sanitize` and its probes, though not a client's seed or images."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from fedmeta.attacks.base import Attack
from fedmeta.attacks.settings import AttackSettings
from fedmeta.attacks.turn import Turn
from fedmeta.core.arrays import Floats
from fedmeta.core.settings import setting


@dataclass
class Skew(Attack):
    name = "skew"
    about = "skews the whole embedding toward its backdoor, so that a copy keeps some of it"

    skew: float = setting(0.5, "The share of the skew that the embedding takes.", (0, 1))
    skew_steps: int = setting(1500, "The steps in which it is planted.", (1, 1_000_000))

    def update(self, turn: Turn) -> Floats:
        from fedmeta.attacks.searches.skew import skewed_network

        train = partial(skewed_network, turn, self.skew, self.skew_steps)
        return turn.boost * turn.trained_once(train)

    @classmethod
    def config_problems(cls, settings: AttackSettings) -> Iterator[str]:
        if not settings.retrain:
            yield "attack=skew trains on each round's model, so it needs attack.retrain=true."
