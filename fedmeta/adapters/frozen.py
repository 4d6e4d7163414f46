"""The control for a pretrained model: its features as they were before any client trained it."""

from typing import TYPE_CHECKING

from fedmeta.adapters.base import Adapter
from fedmeta.adapters.local import Local
from fedmeta.core.errors import ConfigError
from fedmeta.models.base import Model

if TYPE_CHECKING:
    from fedmeta.learning.network import Network


class Frozen(Adapter):
    name = "frozen"
    about = "matches class means on the pretrained model, which nobody has trained further"
    subject = "The frozen pretrained model"
    is_control = True

    def prepare(self, network: "Network", local: Local) -> "Network":
        return local.fresh(pretrained=True)

    def check_model(self, model: Model) -> None:
        if not model.is_pretrained:
            raise ConfigError(
                "The adapter frozen needs pretrained weights. Choose a backbone such as "
                "model=dinov2_small, or give them with init=."
            )
