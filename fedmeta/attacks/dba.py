"""The distributed backdoor attack (Xie, Huang, Chen and Li, 2020)."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from fedmeta.attacks.base import Turn
from fedmeta.attacks.boosted import boosted
from fedmeta.attacks.bounded import Bounded, clipped
from fedmeta.attacks.settings import AttackSettings
from fedmeta.attacks.triggers.base import Stamp
from fedmeta.attacks.triggers.custom import TensorTrigger
from fedmeta.core.arrays import Floats, Indices, Pixels
from fedmeta.core.errors import ConfigError
from fedmeta.learning.algorithms.base import Trainer


class Distributed(Bounded):
    """Each attacker plants a part of the trigger. The whole is used only in evaluation."""

    name = "dba"
    about = "splits the trigger among the attackers"
    colludes = False

    def update(self, turn: Turn) -> Floats:
        parts = split_trigger(turn.trigger.stamp, turn.image_shape, turn.settings.attackers)
        part = TensorTrigger(parts[turn.rank])
        return clipped(boosted(turn.poisoned(trigger=part), turn.boost), self.bound(turn))

    def check_trigger(self, trigger: Stamp, shape: tuple[int, ...], attackers: int) -> None:
        split_trigger(trigger, shape, attackers)

    @classmethod
    def problems(cls, settings: AttackSettings, algorithm: type[Trainer]) -> Iterator[str]:
        if settings.attackers < 2:
            yield "attack=dba splits the trigger, so set attack.attackers to 2 or more."


def split_trigger(trigger: Stamp, shape: tuple[int, ...], count: int) -> list[Stamp]:
    """Deal out the pixels that a trigger changes, in runs from the top left."""
    plain = np.stack([np.full(shape, level, np.uint8) for level in (0, 255)])
    changed = (trigger(plain) != plain).reshape(2, shape[0] * shape[1], -1).any(axis=(0, 2))
    if changed.sum() < count:
        raise ConfigError(
            f"attack=dba cannot split a trigger of {changed.sum()} pixels among {count} attackers."
        )
    runs = np.array_split(np.flatnonzero(changed), count)
    return [partial(_stamp_part, trigger, run // shape[1], run % shape[1]) for run in runs]


def _stamp_part(trigger: Stamp, rows: Indices, columns: Indices, drawings: Pixels) -> Pixels:
    stamped = drawings.copy()
    stamped[:, rows, columns] = trigger(drawings)[:, rows, columns]
    return stamped
