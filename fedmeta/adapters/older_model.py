"""The simplest answer to a late attack: a client keeps using a shared model from before it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from fedmeta.adapters.base import Adapter, Role
from fedmeta.adapters.local import Local
from fedmeta.core.settings import setting

if TYPE_CHECKING:
    from fedmeta.learning.network import Network


@dataclass
class OlderModel(Adapter):
    name = "older_model"
    about = "keeps the shared model from some rounds back, and matches class means"
    report_role = Role.BASELINE
    subject = "Keeping an older model"

    rounds: int = setting(50, "How many rounds back the model is from.", (1, 100_000))

    @property
    def earlier_rounds(self) -> tuple[int]:  # type: ignore[override]
        return (self.rounds,)

    def prepare(self, network: "Network", local: Local) -> "Network":
        return local.earlier[self.rounds]
