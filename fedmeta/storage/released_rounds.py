"""The last round that DP training released, kept beside the ledger and not in the run folder.

A second draw of a round would spend more than was charged. A run folder can be copied, restored
or damaged, so it cannot be trusted to know how far its run has come. Nor can such a run go back to
make a lost file again, so its stages' models and its momentum are backed up here too.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

import filelock

from fedmeta.core.errors import RunError
from fedmeta.core.files import make_private, write_atomically
from fedmeta.federation.server.rounds import Aggregate, Outcome
from fedmeta.models.base import Model
from fedmeta.storage.checkpoints import (
    Checkpoint,
    is_whole,
    load_checkpoint,
    load_note,
    save_checkpoint,
)

_NUMBERED = ("failed", "screened", "norms", "skipped")  # by client or by cohort


class ReleasedRounds:
    def __init__(self, path: Path, model: Model) -> None:
        self.path, self._model = path, model
        self._backups = path.with_suffix("")

    def release(self, round_number: int, draw: Callable[[], Outcome]) -> Outcome:
        """Return the round's outcome, which is drawn only if it never was before."""
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with filelock.FileLock(self.path.with_suffix(".lock")):
            last = self.require_next(round_number)
            if last and last.round_number == round_number:
                return last
            outcome = draw()
            self._store(outcome)
            return outcome

    def require_next(self, round_number: int) -> Outcome | None:
        """Refuse to go on at any round but the last released one or the next. Return the last."""
        last = self._last()
        reached = last.round_number if last else 0
        if reached > round_number:
            raise RunError(
                f"Round {reached} of this run was released, and this folder is whole only up to "
                f"round {round_number - 1}. Noise is never drawn twice for a round. Resume the "
                "folder that got furthest, or start a new run."
            )
        if reached < round_number - 1:
            raise RunError(
                f"{self.path} must hold this run's round {round_number - 1}, to show that "
                "no later one was released. Bring it along with the ledger, or start a new run."
            )
        return last

    def back_up(self, models: Sequence[Path], memory: Path) -> None:
        """Copy those of these files that exist, and drop the memory of earlier rounds."""
        self._backups.mkdir(mode=0o700, exist_ok=True)
        for file in filter(Path.exists, [*models, memory]):
            if not (backup := self._backups / file.name).exists():
                write_atomically(backup, file.read_bytes())
                make_private(backup)
        for earlier in self._backups.glob("defense-*"):
            if earlier.name != memory.name:
                earlier.unlink(missing_ok=True)

    def restore(self, file: Path) -> bool:
        """Replace a lost or damaged file with its backup, if it has one. Tell whether it did."""
        backup = self._backups / file.name
        if is_whole(file) or not is_whole(backup):
            return False
        write_atomically(file, backup.read_bytes())
        return True

    def _store(self, outcome: Outcome) -> None:
        note = {name: getattr(outcome.aggregate, name) for name in ("accepted", *_NUMBERED)}
        checkpoint = Checkpoint(outcome.weights, outcome.round_number)
        save_checkpoint(self.path, self._model, checkpoint, note)
        make_private(self.path)

    def _last(self) -> Outcome | None:
        if not self.path.exists():
            return None
        checkpoint, note = load_checkpoint(self.path, self._model), load_note(self.path)
        aggregate = Aggregate(accepted=note["accepted"])
        for name in _NUMBERED:
            stored = note.get(name, {})
            getattr(aggregate, name).update({int(key): value for key, value in stored.items()})
        return Outcome(checkpoint.round_number, checkpoint.weights, aggregate)
