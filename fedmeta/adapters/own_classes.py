"""A client adapts the shared model to its own classes, which it has more images of than anyone."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from fedmeta.adapters.base import Adapter
from fedmeta.adapters.local import Local
from fedmeta.core.settings import positive, setting
from fedmeta.learning.losses import MatchingLoss
from fedmeta.learning.optimizers import Muon, warm_up_and_decay
from fedmeta.learning.state import IMAGES_PER_STEP

if TYPE_CHECKING:
    from fedmeta.learning.network import Network

_BATCH = 40


@dataclass
class OwnClasses(Adapter):
    name = "own_classes"
    about = "trains the shared model briefly on the client's own classes, and matches class means"

    steps: int = setting(200, "The steps on the client's own classes.", (0, 100_000))
    rate: float = setting(0.06, "Muon's peak learning rate.", positive(10))

    def prepare(self, network: "Network", local: Local) -> "Network":
        batches = (local.augment.own_classes(_BATCH) for _ in range(self.steps))
        loss = MatchingLoss(local.augment.matching_scale)
        return network.fit(batches, loss, Muon(self.rate), self.steps, warm_up_and_decay)

    def preparation_cost(self) -> float:
        return self.steps * _BATCH / IMAGES_PER_STEP
