"""Earlier rounds' models, kept beside a checkpoint for an adapter that asks for them."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from fedmeta.adapters.guard import GuardedAdapter
from fedmeta.core.arrays import Floats
from fedmeta.core.errors import RunError
from fedmeta.models.base import Model
from fedmeta.storage.checkpoints import Checkpoint, load_checkpoint, save_checkpoint

ROUND_FILES = "round-*.safetensors"


def rounds_before(round_number: int, earlier_rounds: Iterable[int]) -> dict[int, int]:
    """Map each number of rounds back to a round. Round 0 is the start, and the furthest back."""
    return {back: max(round_number - back, 0) for back in earlier_rounds}


@dataclass(frozen=True)
class RoundModels:
    folder: Path
    model: Model

    def path(self, round_number: int) -> Path:
        return self.folder / ROUND_FILES.replace("*", str(round_number))

    def rounds(self) -> list[int]:
        numbers = (file.stem.partition("-")[2] for file in self.folder.glob(ROUND_FILES))
        return sorted(int(each) for each in numbers if each.isdecimal())

    def save(self, checkpoint: Checkpoint) -> None:
        save_checkpoint(self.path(checkpoint.round_number), self.model, checkpoint)

    def load(self, round_number: int) -> Floats:
        return load_checkpoint(self.path(round_number), self.model).weights

    def keep_only(self, rounds: Collection[int]) -> None:
        for number in self.rounds():
            if number not in rounds:
                self.path(number).unlink(missing_ok=True)

    def for_adapter(self, adapter: GuardedAdapter, round_number: int) -> dict[int, Floats]:
        """Return what `adapter` is given beside the model of that round, by rounds back."""
        wanted = rounds_before(round_number, adapter.earlier_rounds)
        if lacking := [number for number in wanted.values() if not self.path(number).exists()]:
            raise RunError(
                f"The adapter {adapter.label} asks for the model of round {lacking[0]} beside that "
                f"of round {round_number}, and {self.path(lacking[0])} was not kept. A run keeps "
                "only the rounds that its adapters ask for. Start one with this adapter in "
                "eval.adapters, or in a deployment name it in the kit before training."
            )
        return {back: self.load(number) for back, number in wanted.items()}
