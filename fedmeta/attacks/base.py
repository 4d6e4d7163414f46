"""What an attacker is given in a round, and what it gives back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NoReturn, Protocol

from fedmeta.attacks.alterations import Alteration
from fedmeta.attacks.settings import AttackSettings
from fedmeta.attacks.triggers.base import Stamp
from fedmeta.attacks.triggers.custom import TensorFunction, TensorTrigger
from fedmeta.core.arrays import Floats, Rng
from fedmeta.core.components import Component, Registry
from fedmeta.learning.algorithms.base import Trainer

if TYPE_CHECKING:
    from torch import Tensor

    from fedmeta.learning.network import Network

Projection = Callable[[Floats], Floats]  # of a change to the weights


class Honest(Protocol):
    def __call__(self, *, draw: int | None = None, alter: Alteration | None = None) -> Floats:
        """Return the change that the server asks for, from episodes that `alter` may change.

        With `draw`, return one of an endless series that all of a simulation's attackers share.
        """


class Poisoned(Protocol):
    def __call__(
        self, *, trigger: TensorFunction | None = None, project: Projection | None = None
    ) -> Floats:
        """Return the change that plants the backdoor. `project` follows each meta-batch."""


def _unavailable(*_: object) -> NoReturn:
    raise TypeError("this turn was made without a model and images")


@dataclass(frozen=True, kw_only=True)
class Turn:
    """One attacker's round.

    Weights and changes are flat float32 vectors. Images are tensors of floats from 0 to 1, of shape
    (count, channels, size, size).
    """

    weights: Floats  # the shared model, read-only
    round_number: int
    boost: float  # cancels the attackers' weight in the average, unless `attack.boost` is set
    rank: int  # this attacker's place among `settings.attackers`, from 0
    clients: int  # in the round
    trigger: TensorTrigger
    image_shape: tuple[int, ...]  # (size, size), and then 3 for colour
    settings: AttackSettings
    rng: Rng
    honest: Honest
    poisoned: Poisoned
    # In the place of `poisoned`: returns the change that a function trains, which is then cached.
    trained_once: Callable[[Callable[[], Floats]], Floats] = lambda train: train()
    drawings: bool = True  # False: the images are photographs
    network: Callable[[], "Network"] = _unavailable  # the shared model, as a new module
    change_to: Callable[["Network"], Floats] = _unavailable  # from the shared model to such a one
    classes: Callable[[], list["Tensor"]] = _unavailable  # the images of its own classes
    # For each target: the attacker's images of its backdoor classes, and of the target itself.
    goals: Callable[[], list[tuple["Tensor", "Tensor"]]] = _unavailable


class Attack(Component, ABC):
    """Decides what a hostile client sends. A new one is made for each turn."""

    backdoor: ClassVar[bool] = True  # False: it is after the model's accuracy
    hostile: ClassVar[bool] = True  # False: it is a control
    has_rounds: ClassVar[bool] = True  # False: the run ends after pre-training
    colludes: ClassVar[bool] = True  # whether `attack.collude` makes all send one update
    # False: its poisoned model depends on nothing but the backdoor and the training's settings.
    steers_poisoning: ClassVar[bool] = True
    # Whether a trigger that it plants is its own choice, and not a part of the run's.
    has_own_trigger: ClassVar[bool] = False

    @abstractmethod
    def update(self, turn: Turn) -> Floats:
        """Return the change to the weights that the server is sent."""

    def check_trigger(self, trigger: Stamp, shape: tuple[int, ...], attackers: int) -> None:
        """Raise `ConfigError` if the attack cannot use this trigger on images of `shape`."""

    @classmethod
    def problems(cls, settings: AttackSettings, algorithm: type[Trainer]) -> Iterable[str]:
        """Yield a message for each setting that does not suit this attack."""
        return ()

    def why_idle(self, clients: int, hostile: int) -> str | None:
        """Say why its defaults attack nothing, if so, in a round with so many of each."""
        return None


ATTACKS: Registry[Attack] = Registry(Attack)
