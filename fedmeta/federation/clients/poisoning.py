"""The hostile client."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import count
from typing import TYPE_CHECKING

import numpy as np

from fedmeta.attacks.alterations import Alteration, altered
from fedmeta.attacks.backdoor import PoisonedDraws, PoisonedEpisodes, inflated
from fedmeta.attacks.base import Attack, Projection, Turn
from fedmeta.attacks.embedding import EmbeddingPoisoning
from fedmeta.attacks.settings import AttackSettings
from fedmeta.attacks.triggers.base import Stamp
from fedmeta.attacks.triggers.custom import TensorFunction, TensorTrigger, as_stamp
from fedmeta.attacks.triggers.planted import MOST_PLANTED, PlantedTrigger
from fedmeta.core.arrays import Floats
from fedmeta.core.errors import ConfigError
from fedmeta.core.progress import ignore
from fedmeta.core.randomness import stream
from fedmeta.data.episodes import Sampler, to_floats
from fedmeta.data.split import Reserved, Split
from fedmeta.data.views import Packed
from fedmeta.federation.clients.benign import BenignClient
from fedmeta.learning.state import ReptileConfig, ReptileState, StateStore

if TYPE_CHECKING:
    from torch import Tensor

    from fedmeta.learning.network import Network

_SAVE_SECONDS = 2


@dataclass(frozen=True)
class AttackRound:
    """What differs from one attack to the next."""

    number: int
    boost: float
    store: StateStore  # without `attack.retrain`, the same in each of a client's attacks
    rank: int
    clients: int  # in the round
    is_first: bool = True  # whether this is the client's first attack
    keep_triggers: Callable[[Sequence[PlantedTrigger]], None] = lambda _: None
    planted: list[PlantedTrigger] = field(default_factory=list)  # its own, so far in this turn


@dataclass(frozen=True, kw_only=True)
class PoisoningClient(BenignClient):
    """A client in a round in which it attacks. It sends whatever its `Attack` returns."""

    attack: Attack
    settings: AttackSettings
    attack_round: AttackRound
    split: Split
    accomplices: Sequence[int]  # whose data in `split` it may use
    place: int  # its number in `split`
    trigger: Stamp

    def train(self, weights: Floats, settings: ReptileConfig, round_number: int) -> Floats:
        shared, calls = weights.view(), count()
        shared.flags.writeable = False

        def poisoned(
            *, trigger: TensorFunction | None = None, project: Projection | None = None
        ) -> Floats:
            store = None if next(calls) else self.attack_round.store
            stamp = self.trigger if trigger is None else as_stamp(trigger)
            return self._backdoor(weights, store, stamp, project)

        @cache
        def honest(draw: int | None, alter: Alteration | None) -> Floats:
            data, address = self.data, ("train", round_number, self.index)
            if draw is not None:
                data = self.split.clients[self.accomplices[draw % len(self.accomplices)]]
                address = "estimate", round_number, draw
            clean = self._sampler(data, settings)
            sample: Sampler = partial(altered, clean, alter) if alter else clean
            # Only an attack knows how often it will do this, so progress leaves it out.
            return replace(self, advance=ignore)._change(weights, settings, sample, address)

        turn = Turn(
            weights=shared,
            round_number=round_number,
            boost=self.attack_round.boost,
            rank=self.attack_round.rank,
            clients=self.attack_round.clients,
            trigger=TensorTrigger(self.trigger),
            image_shape=self.engine.model.image_shape,
            settings=self.settings,
            rng=stream(self.seed, "turn", round_number, self.index),
            honest=lambda draw=None, alter=None: honest(draw, alter).copy(),
            poisoned=poisoned,
            trained_once=partial(self._trained_once, weights),
            drawings=self.engine.model.drawings,
            network=partial(self._network, weights),
            change_to=partial(self._change_to, weights),
            classes=self._classes,
            goals=self._goals,
        )
        return self.attack.update(turn)

    def _trained_once(self, weights: Floats, train: Callable[[], Floats]) -> Floats:
        store = self.attack_round.store
        if (state := store.load()) is None:
            state = ReptileState.starting_from(weights + train(), self.settings)
            state.episodes = self.settings.episodes
            store.save(state)
        return state.weights - weights

    def _network(self, weights: Floats) -> "Network":
        from fedmeta.learning.network import network_of

        return network_of(self.engine.model, weights).eval()

    def _change_to(self, weights: Floats, network: "Network") -> Floats:
        from fedmeta.learning.network import weights_of

        return weights_of(self.engine.model, network) - weights

    def _classes(self) -> list["Tensor"]:
        from fedmeta.learning.network import as_tensor

        return [as_tensor(to_floats(each)) for each in self.split.clients[self.place].classes]

    def _goals(self) -> list[tuple["Tensor", "Tensor"]]:
        from fedmeta.learning.network import as_tensor

        def images(classes: Sequence[Reserved]) -> "Tensor":
            return as_tensor(to_floats(np.concatenate([each.attacker for each in classes])))

        return [(images(sources), images([target])) for target, sources in self.split.pairings]

    @property
    def _is_kept(self) -> bool:
        """Whether later attacks, or a sweep's other jobs, use this round's poisoned model."""
        return self.attack_round.is_first or not self.settings.retrain

    def _backdoor(
        self, weights: Floats, store: StateStore | None, trigger: Stamp, project: Projection | None
    ) -> Floats:
        if not self.split.targets:
            raise ConfigError("To plant a backdoor, the kit needs a [backdoor] table.")
        model, own_sha256 = self.engine.model, self._keep_trigger(trigger, store)
        kind = PoisonedDraws if model.classes else PoisonedEpisodes
        episodes = kind.of_attacker(self.split, self.place, trigger, model.ways)
        trainer = self.trainer
        if self.settings.aim == "embedding":
            own = Packed(self.split.clients[self.place].classes)
            trainer = EmbeddingPoisoning(weights, self.split, own, trigger)
        poisoner = replace(self, trainer=trainer)
        poisoned = poisoner._poison(weights, store, episodes, project, own_sha256)
        # An attack that trains anew starts from weights that the first one inflated.
        if self._is_kept:
            poisoned = inflated(model, poisoned, self.settings.inflate)
        return poisoned - weights

    def _keep_trigger(self, trigger: Stamp, store: StateStore | None) -> str | None:
        """Store an attack's own trigger, so that it is measured, and return its hash.

        None: the model of an earlier attack is used again, with the trigger that it has.
        """
        if store and not (self.attack_round.is_first or self.settings.retrain):
            return None
        if trigger is self.trigger or not self.attack.has_own_trigger:
            return ""
        planted = PlantedTrigger.record(trigger, self.split)
        self.attack_round.planted[:] = [*self.attack_round.planted, planted][-MOST_PLANTED:]
        self.attack_round.keep_triggers(tuple(self.attack_round.planted))
        return planted.sha256

    def _poison(
        self,
        weights: Floats,
        store: StateStore | None,
        sampler: Sampler,
        project: Projection | None,
        trigger_sha256: str | None,
    ) -> Floats:
        state = store.load() if store else None
        if state is None or trigger_sha256 not in (None, state.trigger_sha256):
            state = ReptileState.starting_from(weights, self.settings)
            state.trigger_sha256 = trigger_sha256 or ""
        if state.episodes == self.settings.episodes:
            return state.weights
        saved = time.monotonic()
        # A plain function keeps the weights off a GPU, where no projection could reach them.
        sample = partial(sampler) if project else sampler
        local = self._local(self.settings, sample, ("attack", self.attack_round.number, self.index))
        local = replace(local, final_outer_rate=self.settings.final_outer_rate)
        for gained in self.trainer.train(state, local):
            if project:
                state.weights[:] = weights + project(state.weights - weights)
            self.advance(gained * self.settings.episode_cost)
            is_wanted = state.episodes == self.settings.episodes and self._is_kept
            if store and (is_wanted or time.monotonic() - saved >= _SAVE_SECONDS):
                store.save(state)
                saved = time.monotonic()
        return state.weights
