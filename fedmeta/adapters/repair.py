"""The base of published defences that repair the shared model's own weights.

They are adapted to an embedding, and get the sanitizer's batches. By default each takes as many
passes through the network as the sanitizer does.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from fedmeta.adapters.base import FORWARD_COST, Adapter, Role
from fedmeta.adapters.local import Local
from fedmeta.adapters.sanitizer import Sanitizer, Teacher
from fedmeta.core.lazy import Tensor
from fedmeta.core.settings import setting
from fedmeta.core.workers import raise_if_stopped
from fedmeta.learning.losses import Loss, MatchingLoss, mixed_loss
from fedmeta.learning.state import IMAGES_PER_STEP

if TYPE_CHECKING:
    from fedmeta.learning.network import Network


@dataclass
class Repair(Adapter):
    report_role = Role.BASELINE
    passes: ClassVar[float]  # through the network, in a step

    steps: int = setting(0, "The training steps.", (0, 100_000))
    trust: float = setting(1.0, "The share of batches that the shared model labels.", (0, 1))

    def batches(
        self, shared: "Network", local: Local, count: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Return batches on the network's device. Its later changes do not affect their targets."""
        teacher = Teacher(copy.deepcopy(shared), local.augment, Sanitizer.batch_size, aligning=0)
        device = shared.head.weight.device

        def moved(batch: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            raise_if_stopped()
            return batch[0].to(device), batch[1].to(device)

        return map(moved, teacher.batches(count, self.trust))

    def loss(self, local: Local) -> Loss:
        return mixed_loss(MatchingLoss(local.augment.matching_scale))

    def preparation_cost(self) -> float:
        passes = self.steps * (self.passes + self.trust * FORWARD_COST)
        return passes * Sanitizer.batch_size / IMAGES_PER_STEP


def uniform_like(tensor: Tensor, most: float, local: Local) -> Tensor:
    """Draw from -most to most. The client's own generator lets clients work at once."""
    return tensor.new_tensor(local.rng.uniform(-most, most, tensor.shape))
