"""The hostile client."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import count
from typing import Protocol

import numpy as np

from fedmeta.arrays import Floats
from fedmeta.attacks.adaptive import AdaptiveAttack, step_cost
from fedmeta.attacks.backdoor import PoisonedDraws, PoisonedEpisodes, inflated
from fedmeta.attacks.base import Alteration, Attack, Projection, Turn
from fedmeta.attacks.catalogue import ATTACKS
from fedmeta.attacks.triggers import Trigger
from fedmeta.clients.benign import BenignClient
from fedmeta.config.schema import AttackConfig, ReptileConfig, SanitizeConfig
from fedmeta.data.episodes import Sampler
from fedmeta.data.split import Split
from fedmeta.errors import ConfigError
from fedmeta.learning.algorithms.reptile import ReptileState
from fedmeta.learning.engines.base import Learner
from fedmeta.plugins import Plugin
from fedmeta.progress import ignore
from fedmeta.randomness import stream

_SAVE_SECONDS = 2


class AttackStore(Protocol):
    """Keeps a long attack's progress across a restart."""

    def load(self) -> ReptileState | None: ...

    def save(self, state: ReptileState) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Strike:
    """What differs from one attack to the next."""

    boost: float
    store: AttackStore  # without `attack.retrain`, the same in each of a client's attacks
    is_first: bool  # of this client's
    rank: int
    clients: int  # in the round


@dataclass(frozen=True, kw_only=True)
class PoisoningClient(BenignClient):
    """A client in a round in which it attacks. It sends whatever its `Attack` returns."""

    attack: AttackConfig
    strike: Strike
    split: Split
    accomplices: Sequence[int]  # whose data in `split` it may use
    place: int  # its own, in `split`
    trigger: Trigger
    sanitizer: SanitizeConfig  # what an adaptive attacker trains through
    own: Plugin | None = None

    def train(self, weights: Floats, settings: ReptileConfig, round_number: int) -> Floats:
        shared, calls = weights.view(), count()
        shared.flags.writeable = False

        def poisoned(
            *, trigger: Trigger | None = None, project: Projection | None = None
        ) -> Floats:
            store = None if next(calls) else self.strike.store
            return self._backdoor(weights, round_number, store, trigger or self.trigger, project)

        honest = cache(partial(self._honest, weights, settings, round_number))
        turn = Turn(
            weights=shared,
            round_number=round_number,
            boost=self.strike.boost,
            rank=self.strike.rank,
            clients=self.strike.clients,
            trigger=self.trigger,
            image_shape=self.engine.model.image_shape,
            settings=self.attack,
            rng=stream(self.seed, "turn", round_number, self.index),
            honest=lambda draw=None, alter=None: honest(draw, alter).copy(),
            poisoned=poisoned,
        )
        if not self.own:
            return ATTACKS[self.attack.name]().update(turn)
        with self.own.blamed():
            change = np.asarray(self.own.build(Attack).update(turn), np.float32)
            if change.shape != weights.shape:
                raise TypeError(f"`update` must return shape {weights.shape}, not {change.shape}")
            return change

    def _honest(
        self,
        weights: Floats,
        settings: ReptileConfig,
        round_number: int,
        draw: int | None,
        alter: Alteration | None,
    ) -> Floats:
        data, address = self.data, ("train", round_number, self.index)
        if draw is not None:
            data = self.split.clients[self.accomplices[draw % len(self.accomplices)]]
            address = "estimate", round_number, draw
        clean = self._sampler(data)
        sample: Sampler = (lambda rng: alter(clean(rng), rng)) if alter else clean
        # Only an attack knows how often it will do this, so progress leaves it out.
        return replace(self, advance=ignore)._change(weights, settings, sample, address)

    def _backdoor(
        self,
        weights: Floats,
        round_number: int,
        store: AttackStore | None,
        trigger: Trigger,
        project: Projection | None,
    ) -> Floats:
        if not self.split.targets:
            raise ConfigError("To plant a backdoor, the kit needs a [backdoor] table.")
        model = self.engine.model
        kind = PoisonedDraws if model.classes else PoisonedEpisodes
        episodes = kind.of_attacker(self.split, self.place, trigger, model.ways)
        poisoned = self._poison(weights, round_number, store, episodes, project)
        if self.attack.name == "adaptive" and isinstance(episodes, PoisonedEpisodes):
            poisoned = self._adapt(episodes, poisoned, round_number)
        # An attack that trains anew starts from weights that the first one inflated.
        if self.strike.is_first or not self.attack.retrain:
            poisoned = inflated(model, poisoned, self.attack.inflate)
        return poisoned - weights

    def _poison(
        self,
        weights: Floats,
        round_number: int,
        store: AttackStore | None,
        episodes: Sampler,
        project: Projection | None,
    ) -> Floats:
        state = (store.load() if store else None) or ReptileState.starting_from(
            weights, self.attack
        )
        if state.episodes == self.attack.episodes:
            return state.weights
        saved = time.monotonic()
        for gained in self.trainer(
            state,
            engine=self.engine,
            workers=self.workers,
            settings=self.attack,
            # A plain function keeps the weights off a GPU, where no projection could reach them.
            sample=partial(episodes) if project else episodes,
            episode_rng=partial(stream, self.seed, "attack", round_number, self.index),
            final_outer_rate=self.attack.final_outer_rate,
        ):
            if project:
                state.weights[:] = weights + project(state.weights - weights)
            self.advance(gained * self.attack.inner_steps)
            is_wanted = state.episodes == self.attack.episodes and (
                self.strike.is_first or not self.attack.retrain
            )
            if store and (is_wanted or time.monotonic() - saved >= _SAVE_SECONDS):
                store.save(state)
                saved = time.monotonic()
        return state.weights

    def _adapt(self, episodes: PoisonedEpisodes, weights: Floats, round_number: int) -> Floats:
        adaptive = AdaptiveAttack(self.engine, episodes, self.attack.adaptive, self.sanitizer)
        teacher = Learner.starting_from(weights)

        def steps() -> Iterator[None]:
            for _ in adaptive.train(teacher, stream(self.seed, "adapt", round_number, self.index)):
                self.advance(step_cost(adaptive.sanitizer))
                yield

        self.workers.interleave([steps()])
        return teacher.weights
