"""FedProx (Li et al., 2020): a client's loss gains mu / 2 * |w - w_shared|^2."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from fedmeta.core.lazy import Tensor, torch
from fedmeta.core.settings import setting
from fedmeta.federation.defenses.base import ClientRound, Defense

if TYPE_CHECKING:
    from fedmeta.learning.network import Network


@dataclass
class FedProx(Defense):
    name = "fedprox"
    about = "averages, and clients add their squared distance from the shared model to their loss"

    mu: float = setting(0.1, "μ, twice the weight of the squared distance in the loss.", (0, 10**6))

    def client_penalty(self, network: "Network", current: ClientRound) -> Tensor:
        moves = (each - current.parameters[name] for name, each in network.trainable().items())
        return self.mu / 2 * torch.stack([move.square().sum() for move in moves]).sum()
