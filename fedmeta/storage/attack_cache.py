"""An attacker's first poisoned model, which a sweep over defences would train again and again."""

from collections.abc import Callable
from dataclasses import asdict, dataclass

from fedmeta.config.schema import Config
from fedmeta.files import cache_folder
from fedmeta.learning.state import ReptileState
from fedmeta.storage.checkpoints import AttackFile, Checkpoint
from fedmeta.storage.pretrain_cache import digest, federation_of


@dataclass(frozen=True)
class CachedAttack:
    """A `StateStore` that looks in the cache when the run's own file has nothing."""

    file: AttackFile  # the run's
    config: Config
    data: list[str]  # hashes of the data set, and of the trigger
    round_number: int
    client: int
    latest: Callable[[], Checkpoint]

    def load(self) -> ReptileState | None:
        if state := self.file.load():
            return state
        if (shared := self._shared()) and (state := shared.load()):
            self.file.save(state)
        return state

    def save(self, state: ReptileState) -> None:
        self.file.save(state)
        if state.episodes == self.config.attack.episodes and (shared := self._shared()):
            shared.save(state)

    def _shared(self) -> AttackFile | None:
        """Return the cache's file, or None outside the attack's round, when its key is unknown."""
        config, model, start = self.config, self.file.model, self.latest()
        if start.round_number != self.round_number - 1:
            return None
        settings = asdict(config)
        parts = "federation", "aggregation", "pretrain", "attack", "recover"
        determinants = [
            federation_of(config, self.data[0]),
            self.data,
            [settings[p] for p in parts],
        ]
        determinants += [config.noised, self.client, model.sha256(start.weights)]
        return AttackFile(cache_folder() / "attacks" / f"{digest(determinants)}.safetensors", model)
