"""The hostile client."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from fedmeta.arrays import Floats
from fedmeta.attacks.adaptive import AdaptiveAttack, step_cost
from fedmeta.attacks.backdoor import PoisonedEpisodes, boosted, inflated
from fedmeta.clients.benign import BenignClient
from fedmeta.config.schema import AttackConfig, ReptileConfig
from fedmeta.learning.engine import Learner
from fedmeta.learning.reptile import ReptileState, reptile
from fedmeta.randomness import stream

_SAVE_SECONDS = 2


class AttackStore(Protocol):
    """Keeps a long attack's progress across a restart."""

    def load(self) -> ReptileState | None: ...

    def save(self, state: ReptileState) -> None: ...


@dataclass(frozen=True)
class Strike:
    """What differs from one attack to the next."""

    boost: float
    store: AttackStore


@dataclass(frozen=True, kw_only=True)
class PoisoningClient(BenignClient):
    """Honest except in the rounds of `strikes`. There it ignores the server's settings, trains
    on poisoned episodes, and sends its change multiplied by the boost."""

    attack: AttackConfig
    strikes: Mapping[int, Strike]
    episodes: PoisonedEpisodes
    adaptive: AdaptiveAttack | None = None

    def train(self, weights: Floats, settings: ReptileConfig, round_number: int) -> Floats:
        if (strike := self.strikes.get(round_number)) is None:
            return super().train(weights, settings, round_number)
        poisoned = self._poison(weights, round_number, strike.store)
        if self.adaptive:
            poisoned = self._adapt(self.adaptive, poisoned, round_number)
        if round_number == min(self.strikes):  # later attacks start from inflated weights
            poisoned = inflated(self.engine.model, poisoned, self.attack.inflate)
        return boosted(poisoned - weights, strike.boost)

    def _poison(self, weights: Floats, round_number: int, store: AttackStore) -> Floats:
        state = store.load() or ReptileState.starting_from(weights, self.attack)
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
                store.save(state)
                saved = time.monotonic()
        return state.weights

    def _adapt(self, adaptive: AdaptiveAttack, weights: Floats, round_number: int) -> Floats:
        teacher = Learner.starting_from(weights)

        def steps() -> Iterator[None]:
            for _ in adaptive.train(teacher, stream(self.seed, "adapt", round_number, self.index)):
                self.advance(step_cost(adaptive.sanitizer))
                yield

        self.workers.interleave([steps()])
        return teacher.weights
