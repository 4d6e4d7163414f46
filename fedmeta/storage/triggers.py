"""The triggers that attackers chose for themselves, as a run folder keeps them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedmeta.attacks.triggers.planted import MOST_PLANTED, PlantedTrigger
from fedmeta.core.files import write_atomically
from fedmeta.learning.state import ReptileState, StateStore
from fedmeta.models.tensors import Tensors
from fedmeta.storage.checkpoints import load_tensors, save_tensors


@dataclass(frozen=True)
class TriggerFiles:
    folder: Path

    def save(self, client: int, triggers: Sequence[PlantedTrigger]) -> None:
        """An attacker's triggers of its latest turn replace its earlier ones."""
        triggered = np.stack([each.triggered for each in triggers])
        tensors = Tensors({"clean": triggers[0].clean, "triggered": triggered})
        save_tensors(self.folder / f"client-{client}.safetensors", tensors)

    def files(self) -> list[Path]:
        return sorted(self.folder.glob("client-*"))

    def load(self) -> list[PlantedTrigger]:
        """Return each distinct trigger once, up to a limit."""
        files = map(load_tensors, self.files())
        found = [
            PlantedTrigger(file["clean"], each) for file in files for each in file["triggered"]
        ]
        return list({each.sha256: each for each in found}.values())[-MOST_PLANTED:]

    def save_strongest(self, sha256: str) -> None:
        write_atomically(self.folder / "strongest.txt", sha256)

    def strongest(self) -> str:
        """Return the hash of the one that is measured among several. Empty: it is the run's."""
        path = self.folder / "strongest.txt"
        return path.read_text("ascii", "replace") if path.exists() else ""


@dataclass(frozen=True)
class AttackerFiles:
    """An `AttackStore` in a run folder."""

    progress: StateStore
    triggers: TriggerFiles
    client: int

    def load(self) -> ReptileState | None:
        return self.progress.load()

    def save(self, state: ReptileState) -> None:
        self.progress.save(state)

    def keep_triggers(self, triggers: Sequence[PlantedTrigger]) -> None:
        self.triggers.save(self.client, triggers)
