"""What an attacker is given in a round."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from fedmeta.attacks.alterations import Alteration
from fedmeta.attacks.settings import AttackSettings
from fedmeta.attacks.triggers.base import TensorFunction
from fedmeta.attacks.triggers.guard import GuardedTrigger
from fedmeta.core.arrays import Floats, Pixels, Rng
from fedmeta.core.errors import ConfigError
from fedmeta.core.lazy import Tensor
from fedmeta.data.episodes import to_floats
from fedmeta.data.split import Split
from fedmeta.learning.engine import Engine

if TYPE_CHECKING:
    from fedmeta.learning.network import Network

Projection = Callable[[Floats], Floats]  # of a change to the weights


@dataclass(kw_only=True)
class Turn(ABC):
    """One attacker's round.

    Weights and changes are flat float32 vectors. Images are tensors of floats from 0 to 1, of shape
    (count, channels, size, size).
    """

    weights: Floats  # the shared model, read-only
    round_number: int
    boost: float  # cancels the attackers' weight in the average, unless `attack.boost` is set
    rank: int  # this attacker's place among `settings.attackers`, from 0
    clients: int  # in the round
    settings: AttackSettings
    rng: Rng = field(init=False)
    # An attack uses the rest only through the methods.
    engine: Engine = field(init=False)
    split: Split
    place: int  # the attacker's number in `split`
    stamp: GuardedTrigger

    @abstractmethod
    def honest(self, *, draw: int | None = None, alter: Alteration | None = None) -> Floats:
        """Return the change that the server asks for, from episodes that `alter` may change.

        With `draw`, return one of an endless series that all of a simulation's attackers share.
        """

    @abstractmethod
    def poisoned(
        self, *, trigger: TensorFunction | None = None, project: Projection | None = None
    ) -> Floats:
        """Return the change that plants the backdoor. `project` follows each meta-batch."""

    @abstractmethod
    def trained_once(self, train: Callable[[], "Network"]) -> Floats:
        """Return the change to the network that `train` makes, stored as `poisoned`'s is."""

    @property
    def image_shape(self) -> tuple[int, ...]:
        """(size, size), and then 3 for colour."""
        return self.engine.model.image_shape

    @property
    def drawings(self) -> bool:
        """False: the images are photographs."""
        return self.engine.model.drawings

    def trigger(self, images: Tensor) -> Tensor:
        """Return the images with the run's trigger. They have 8 bits, and so no gradient."""
        return self.stamp.on_tensors(images)

    def network(self) -> "Network":
        """Return the shared model as a new module, in evaluation mode."""
        from fedmeta.learning.building import network_of

        return network_of(self.engine.model, self.weights).eval()

    def change_to(self, network: "Network") -> Floats:
        """Return the change from the shared model to a `network()` that has been trained."""
        from fedmeta.learning.building import weights_of

        return weights_of(self.engine.model, network) - self.weights

    def classes(self) -> list[Tensor]:
        """Return the images of each of the attacker's own classes."""
        return [self._tensor(each) for each in self.split.clients[self.place].classes]

    def goals(self) -> list[tuple[Tensor, Tensor]]:
        """For each target, return the attacker's images of its backdoor classes, and of itself."""
        self._require_goals()
        return [
            (self._tensor(*(each.attacker for each in sources)), self._tensor(target.attacker))
            for target, sources in self.split.pairings
        ]

    def _require_goals(self) -> None:
        if not self.split.targets:
            raise ConfigError("To plant a backdoor, the kit needs a [backdoor] table.")

    def _tensor(self, *classes: Pixels) -> Tensor:
        from fedmeta.data.tensors import as_tensor

        return as_tensor(to_floats(np.concatenate(classes)))
