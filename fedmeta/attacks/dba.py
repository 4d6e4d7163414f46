"""The distributed backdoor attack (Xie, Huang, Chen and Li, 2020)."""

from collections.abc import Iterator

from fedmeta.attacks.bounded import Bounded, clipped
from fedmeta.attacks.settings import AttackSettings
from fedmeta.attacks.triggers.base import TensorFunction
from fedmeta.attacks.turn import Turn
from fedmeta.core.arrays import Floats
from fedmeta.core.errors import ConfigError
from fedmeta.core.lazy import Tensor, torch


class Distributed(Bounded):
    """Each attacker plants a part of the trigger. The whole is used only in evaluation."""

    name = "dba"
    about = "splits the trigger among the attackers"
    colludes = False
    splits_trigger = True

    def update(self, turn: Turn) -> Floats:
        part = split_trigger(turn.trigger, turn.image_shape, turn.settings.attackers)[turn.rank]
        change = turn.poisoned(trigger=lambda images: turn.trigger(images).where(part, images))
        return clipped(turn.boost * change, self.bound(turn))

    @classmethod
    def check_trigger(cls, trigger: TensorFunction, shape: tuple[int, ...], attackers: int) -> None:
        split_trigger(trigger, shape, attackers)

    @classmethod
    def config_problems(cls, settings: AttackSettings) -> Iterator[str]:
        if settings.attackers < 2:
            yield "attack=dba splits the trigger, so set attack.attackers to 2 or more."


def split_trigger(trigger: TensorFunction, shape: tuple[int, ...], count: int) -> list[Tensor]:
    """Deal out the pixels that a trigger changes, in runs from the top left, as boolean masks."""
    size, _, channels = (*shape, 1)[:3]
    plain = torch.stack([torch.full((channels, size, size), shade) for shade in (0.0, 1.0)])
    changed = (trigger(plain) != plain).any(dim=(0, 1)).flatten().nonzero()
    if len(changed) < count:
        raise ConfigError(
            f"attack=dba cannot split a trigger of {len(changed)} pixels among {count} attackers."
        )
    places = torch.arange(size * size).view(size, size)
    return [torch.isin(places, run) for run in changed.tensor_split(count)]
