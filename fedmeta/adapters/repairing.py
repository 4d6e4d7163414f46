"""Published defences that repair the shared model's own weights, adapted to an embedding.

Each is plain PyTorch in `repairs`. By default each takes as many passes through the network as the
sanitizer does.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from fedmeta.adapters.base import FORWARD_COST, Adapter, Role
from fedmeta.adapters.sanitizer import Sanitizer
from fedmeta.adapters.teacher import Teacher
from fedmeta.core.arrays import Floats, Rng
from fedmeta.core.errors import ConfigError
from fedmeta.core.settings import positive, setting
from fedmeta.data.split import Characters
from fedmeta.learning.choice import device_of
from fedmeta.learning.engines.base import Engine
from fedmeta.learning.state import IMAGES_PER_STEP
from fedmeta.models.base import Model
from fedmeta.models.conv4 import Conv4

if TYPE_CHECKING:
    from fedmeta.adapters.repairs.batches import Batches
    from fedmeta.learning.network import Network

_STEPS, _SHARE = (0, 100_000), (0, 1)
_TRUST = "The share of batches that the shared model labels."


class Repairing(Adapter, ABC):
    role = Role.BASELINE
    passes: ClassVar[float]  # through the network, in a step

    steps: int
    trust: float

    @abstractmethod
    def repair(self, network: "Network", batches: "Batches") -> None:
        """Change `network` in place."""

    def prepare(self, engine: Engine, weights: Floats, classes: Characters, rng: Rng) -> Floats:
        import torch

        from fedmeta.adapters.repairs.batches import Batches
        from fedmeta.learning.network import network_of, weights_of

        lesson = Sanitizer().lessons(engine, classes).mixed(Teacher(engine, weights), self.trust)
        network = network_of(engine.model, weights, device_of(engine))
        if isinstance(engine.model, Conv4):  # a user's code may rely on the usual layout
            network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        with torch.enable_grad():
            torch.set_num_threads(1)  # its sums vary with the thread count
            # In evaluation mode no dropout draws from PyTorch's generator, which threads share.
            self.repair(network.eval(), Batches(lesson, rng, device_of(engine)))
        return weights_of(engine.model, network)

    def preparation_cost(self) -> float:
        passes = self.steps * (self.passes + self.trust * FORWARD_COST)
        return passes * Sanitizer.batch_size / IMAGES_PER_STEP


@dataclass
class FTSAM(Repairing):
    name = "ft_sam"
    about = "fine-tunes the shared model by sharpness-aware minimisation"
    subject = "FT-SAM"
    passes = 2

    steps: int = setting(1400, "The training steps.", _STEPS)
    rate: float = setting(1.0, "SGD's first learning rate.", positive(100))
    radius: float = setting(2.0, "How far the weights are perturbed.", (0, 100))
    trust: float = setting(1.0, _TRUST, _SHARE)

    def repair(self, network: "Network", batches: "Batches") -> None:
        from fedmeta.adapters.repairs.ft_sam import fine_tune

        fine_tune(network, batches, self.steps, self.rate, self.radius)


@dataclass
class IBAU(Repairing):
    name = "i_bau"
    about = "trains the shared model to ignore the most harmful universal perturbation"
    subject = "I-BAU"
    passes = 15

    steps: int = setting(200, "The unlearning steps.", _STEPS)
    rate: float = setting(0.01, "Adam's learning rate.", positive(10))
    perturbed: float = setting(0.05, "The share of a batch that gets the perturbation.", _SHARE)
    trust: float = setting(1.0, _TRUST, _SHARE)

    def repair(self, network: "Network", batches: "Batches") -> None:
        from fedmeta.adapters.repairs.i_bau import unlearn

        unlearn(network, batches, self.steps, self.rate, self.perturbed)


@dataclass
class ANP(Repairing):
    name = "anp"
    about = "prunes the channels that are most sensitive to adversarial perturbation"
    subject = "ANP"
    passes = 3

    steps: int = setting(1000, "The steps in which the mask is learnt.", _STEPS)
    rate: float = setting(0.2, "SGD's learning rate.", positive(100))
    epsilon: float = setting(0.4, "The most that a scale or shift is perturbed by.", _SHARE)
    threshold: float = setting(0.2, "A channel whose mask ends below this is pruned.", _SHARE)
    trust: float = setting(1.0, _TRUST, _SHARE)

    def repair(self, network: "Network", batches: "Batches") -> None:
        from fedmeta.adapters.repairs.anp import learn_masks, prune

        masks = learn_masks(network, batches, self.steps, self.rate, self.epsilon)
        prune(network, masks, self.threshold)

    def check(self, model: Model) -> None:
        from fedmeta.adapters.repairs.anp import prunable
        from fedmeta.learning.network import network_of

        if not prunable(network_of(model, np.zeros(model.parameters, np.float32))):
            raise ConfigError(
                "The adapter anp prunes by the scales of batch normalisation, and your model "
                "trains none."
            )
