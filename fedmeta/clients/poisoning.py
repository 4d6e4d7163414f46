"""The hostile client."""

import time
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from fedmeta.arrays import Floats
from fedmeta.attacks.backdoor import PoisonedEpisodes, boosted
from fedmeta.clients.benign import BenignClient
from fedmeta.config.schema import AttackConfig, ReptileConfig
from fedmeta.learning.reptile import ReptileState, reptile
from fedmeta.randomness import stream

_SAVE_SECONDS = 2


class AttackStore(Protocol):
    """Keeps a long attack's progress across a restart."""

    def load(self) -> ReptileState | None: ...

    def save(self, state: ReptileState) -> None: ...


@dataclass(frozen=True, kw_only=True)
class PoisoningClient(BenignClient):
    """Honest in every round but one. There it ignores the server's settings, trains on
    poisoned episodes, and sends its change multiplied by `boost`."""

    attack: AttackConfig
    attack_round: int
    episodes: PoisonedEpisodes
    boost: float
    store: AttackStore

    def train(self, weights: Floats, settings: ReptileConfig, round_number: int) -> Floats:
        if round_number != self.attack_round:
            return super().train(weights, settings, round_number)
        state = self.store.load() or ReptileState.starting_from(weights, self.attack)
        saved = time.monotonic()
        for episodes in reptile(
            state,
            engine=self.engine,
            workers=self.workers,
            settings=self.attack,
            sample=self.episodes,
            episode_rng=partial(stream, self.seed, "attack", round_number, self.index),
            final_outer_rate=self.attack.final_outer_rate,
        ):
            self.advance(episodes * self.attack.inner_steps)
            if time.monotonic() - saved >= _SAVE_SECONDS:
                self.store.save(state)
                saved = time.monotonic()
        return boosted(state.weights - weights, self.boost)
