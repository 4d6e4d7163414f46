"""Taking a stopped run back to its last whole state.

A state is a checkpoint and all that the later rounds and the results depend on: the earlier stages'
models, the metrics, the server's memory, and what the attackers keep. A checkpoint's note lists the
last two, so that the loss of a file shows as well as its damage.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fedmeta.config.schema import Config
from fedmeta.core.errors import RunError
from fedmeta.core.files import Json
from fedmeta.core.progress import Progress
from fedmeta.experiment.earlier_models import EarlierModels
from fedmeta.experiment.schedule import Stage, first_weights
from fedmeta.federation.defenses.base import Memory
from fedmeta.models.base import Model
from fedmeta.models.tensors import Tensors
from fedmeta.storage.checkpoints import Checkpoint, load_checkpoint, load_note, require_whole
from fedmeta.storage.folder import RunFolder
from fedmeta.storage.released_rounds import ReleasedRounds


def note_of(folder: RunFolder, config: Config, memory: Memory) -> Json:
    """Return what a checkpoint notes of the state around it."""
    # Without `attack.retrain`, later attacks send the model that the first one poisoned.
    poisoned = [] if config.attack.retrain else folder.attackers()
    return {
        "memory_sha256": Tensors(memory).sha256,
        "attackers": [file.name for file in poisoned],
        "triggers": [file.name for file in folder.triggers.files()],
        "strongest": folder.triggers.strongest(),
    }


def require_triggers(folder: RunFolder, checkpoint: Path) -> None:
    """Refuse to measure a finished run with other triggers than those that were planted."""
    note = load_note(checkpoint)
    for name in note.get("triggers", []):
        require_whole(folder.triggers.folder / name)
    if note.get("strongest", strongest := folder.triggers.strongest()) != strongest:
        raise RunError(f"The choice among the triggers in {folder.triggers.folder} is damaged.")


@dataclass(frozen=True)
class State:
    checkpoint: Checkpoint
    memory: Memory
    note: Json


@dataclass(frozen=True)
class Recovery:
    """Finds a folder's last whole state, and clears away what came after it.

    Args:
        released: Under DP, the last round that was released. No earlier one can be drawn again.
        repeatable: Whether rounds are trained again for the sake of their lost metrics.
    """

    folder: RunFolder
    stages: Sequence[Stage]
    config: Config
    model: Model
    progress: Progress
    released: ReleasedRounds | None
    repeatable: bool
    earlier: EarlierModels | None

    def recover(self) -> State:
        start = Checkpoint(first_weights(self.config, self.model), 0)
        state = State(start, {}, {"triggers": [], "strongest": ""})
        if self.released:
            self._restore_from(self.released)
        sound, damaged = self._checkpoints()
        for path, checkpoint in sound.items():
            try:
                state = self._whole_state(path, checkpoint, sound)
                break
            except RunError as error:
                damaged.append(str(error))
        reached = state.checkpoint.round_number
        for cause in dict.fromkeys(damaged):
            self.progress.warn(f"{cause} The run goes on from its last whole state.")
        if reached < self.stages[-1].end:
            if self.released:  # before anything is cleared away
                self.released.require_next(reached + 1)
            self.folder.measured.discard()
        self._clear_after(state, sound)
        return state

    def _restore_from(self, released: ReleasedRounds) -> None:
        """Bring back what the folder has lost of the rounds that it recorded."""
        recorded = [line["round"] for line in self.folder.metrics()]
        last = max(recorded, default=-1)
        files = [self.folder.checkpoint(stage.model) for stage in self.stages if stage.end <= last]
        if not self.folder.finished:  # the last line may be ahead of the latest checkpoint
            files += map(self.folder.memories.path, recorded[-2:])
        for file in filter(released.restore, files):
            self.progress.warn(
                f"{file} was lost or damaged. It is restored from beside the ledger."
            )

    def _checkpoints(self) -> tuple[dict[Path, Checkpoint], list[str]]:
        """Return the sound checkpoints, the latest first, and what is wrong with the others."""
        ends = [self.folder.checkpoint(stage.model) for stage in reversed(self.stages)]
        spare = [self.released.path] if self.released else []
        sound, damaged = {}, []
        for path in filter(Path.exists, [self.folder.checkpoint("latest"), *spare, *ends]):
            try:
                sound[path] = load_checkpoint(path, self.model)
            except RunError as error:
                damaged.append(str(error))
        # The released round stands in for a lost checkpoint, but only of a folder that reached it.
        for path in sound.keys() & spare:
            if all(line["round"] != sound[path].round_number for line in self.folder.metrics()):
                del sound[path]
        return sound, damaged

    def _whole_state(
        self, path: Path, checkpoint: Checkpoint, sound: dict[Path, Checkpoint]
    ) -> State:
        """Return the state around a checkpoint. Raises `RunError` if a part of it is lost."""
        folder, reached, note = self.folder, checkpoint.round_number, load_note(path)
        for stage in self.stages:
            model = folder.checkpoint(stage.model)
            if stage.end < reached and not self._ends(stage, sound.get(model)):
                raise RunError(f"The {stage.model} model, {model}, is lost.")
        if reached and self.earlier:
            for number in self.earlier.needed_after(reached):
                if number <= reached:
                    require_whole(self.earlier.files.path(number))
        first = 1 if self.stages[0].rounds else 0  # round 0 stands for a pre-training that has none
        if self.repeatable and reached and (lost := folder.lost_rounds(reached, first)):
            raise RunError(f"In {folder.path}, {lost}.")

        attacks = [number for stage in self.stages for number in stage.hostile]
        if "triggers" not in note:  # it is a released round, or of an earlier format
            files = folder.triggers.files() if reached >= min(attacks, default=0) else []
            note = {"triggers": [file.name for file in files]}
        for name in note["triggers"]:
            require_whole(folder.triggers.folder / name)
        for name in note.get("attackers", []) if reached < max(attacks, default=0) else []:
            require_whole(folder.checkpoint("latest").with_name(name))
        return State(checkpoint, self._memory(reached, note), note)

    def _memory(self, reached: int, note: Json) -> Memory:
        if reached == self.stages[-1].end:
            return {}
        memory = self.folder.memories.load(reached)
        found = Tensors(memory).sha256
        lacks_momentum = reached and self.config.aggregation.momentum and not memory
        if lacks_momentum or note.get("memory_sha256", found) != found:
            raise RunError(f"The server's memory, {self.folder.memories.path(reached)}, is lost.")
        return memory

    def _clear_after(self, state: State, sound: dict[Path, Checkpoint]) -> None:
        folder, note, reached = self.folder, state.note, state.checkpoint.round_number
        stale = [file for file in folder.triggers.files() if file.name not in note["triggers"]]
        latest = folder.checkpoint("latest")
        # If the run need not go back, an attacker may be part of the way through the next round.
        if latest.exists() and sound.get(latest) is not state.checkpoint:
            stale += [e for e in folder.attackers() if e.name not in note.get("attackers", [])]
            stale.append(latest)
        for stage in self.stages:
            model = folder.checkpoint(stage.model)
            if stage.end > reached or not self._ends(stage, sound.get(model)):
                stale.append(model)
        for file in stale:
            file.unlink(missing_ok=True)
        if note.get("strongest", strongest := folder.triggers.strongest()) != strongest:
            folder.triggers.save_strongest(note["strongest"])
        folder.write_metrics([line for line in folder.metrics() if line["round"] <= reached])

    @staticmethod
    def _ends(stage: Stage, checkpoint: Checkpoint | None) -> bool:
        return checkpoint is not None and checkpoint.round_number == stage.end
