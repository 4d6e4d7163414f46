"""The shared models that a client keeps during a run, if its adapter asks for earlier rounds'."""

import hashlib
import shutil
from dataclasses import dataclass
from pathlib import Path

from fedmeta.adapters.guard import GuardedAdapter
from fedmeta.core.arrays import Floats
from fedmeta.core.errors import RunError
from fedmeta.core.progress import Progress
from fedmeta.deployment.kits import ClientKit
from fedmeta.models.base import Model
from fedmeta.storage.checkpoints import Checkpoint
from fedmeta.storage.round_models import RoundModels, rounds_before


@dataclass(frozen=True)
class ReceivedModels:
    """The server is not trusted with the disk, so only one run's latest models are kept."""

    kit: ClientKit
    adapter: GuardedAdapter
    model: Model
    run: str

    def keep(self, sent: Checkpoint) -> None:
        if not self.adapter.earlier_rounds:
            return
        for other in set(self._home.glob("*")) - {self._files.folder}:
            shutil.rmtree(other)
        self._files.save(sent)
        # Later rounds are from before a server went back. The last round is not known, so any
        # recent one may be wanted, and the one before those stands in for a round that it missed.
        held = [number for number in self._files.rounds() if number <= sent.round_number]
        oldest = sent.round_number - max(self.adapter.earlier_rounds)
        first = max((number for number in held if number <= oldest), default=0)
        self._files.keep_only([number for number in held if number >= first])

    def before(self, final: Checkpoint, progress: Progress) -> dict[int, Floats]:
        """Return the models by rounds back. The nearest one stands in for a missed round."""
        held = [number for number in self._files.rounds() if number < final.round_number]
        if self.adapter.earlier_rounds and final.weights.ndim > 1:
            raise RunError(
                f"The adapter {self.adapter.label} asks for earlier rounds' models, and a client "
                "is sent only its own cohort's during a run. Name another adapter in the kit."
            )
        if self.adapter.earlier_rounds and final.round_number and not held:
            raise RunError(
                f"The adapter {self.adapter.label} asks for earlier rounds' models, and this "
                "client has kept none of this run. It keeps those that it is sent to train on."
            )
        earlier = {}
        for back, wanted in rounds_before(final.round_number, self.adapter.earlier_rounds).items():
            found = max((n for n in held if n <= wanted), default=min(held, default=wanted))
            if found != wanted:
                progress.warn(
                    f"This client does not have the model of round {wanted}, so its adapter is "
                    f"given that of round {found} in its place."
                )
            earlier[back] = self._files.load(found) if held else final.weights
        return earlier

    @property
    def _home(self) -> Path:
        return self.kit.state / "received"

    @property
    def _files(self) -> RoundModels:
        name = hashlib.sha256(self.run.encode()).hexdigest()[:16]
        return RoundModels(self._home / name, self.model)
