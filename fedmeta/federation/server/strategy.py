"""Federated Reptile as a Flower Strategy."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cache, partial
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy
from numpy.typing import NDArray

from fedmeta.core.arrays import Floats
from fedmeta.core.errors import ConfigError, RunError
from fedmeta.core.randomness import stream
from fedmeta.federation import messages
from fedmeta.federation.defenses.base import Aggregator, Memory, Updates, check_round, left_out_by
from fedmeta.federation.defenses.dp import PrivateMean
from fedmeta.federation.defenses.mean import WeightedMean
from fedmeta.federation.messages import Task
from fedmeta.federation.server.roster import Replies, Roster
from fedmeta.federation.server.rounds import (
    Aggregate,
    Outcome,
    Patience,
    Round,
    capped,
    choose_clients,
    example_cap,
)
from fedmeta.federation.server.settings import AggregationConfig
from fedmeta.learning.state import ReptileConfig

_LAST_STEP = "fedmeta.last_step"  # in the memory, beside what the aggregator keeps

ServerUpdate = Callable[[Floats, ReptileConfig, int], Floats]  # of weights, settings and round


@dataclass
class Cohort:
    """The round under way."""

    plan: Round
    weights: Floats
    nodes: dict[int, int]  # by client, of those who are asked
    absent: dict[int, str]  # chosen, and why they cannot be asked
    needed: int  # sound replies
    patience: Patience
    replies: Replies[int] = field(default_factory=Replies)  # each one's example count

    def has_enough(self) -> bool:
        return len(self.replies.sound) >= self.needed


def _no_root(weights: Floats, settings: ReptileConfig, round_number: int) -> Floats:
    raise ConfigError("The defence needs the server's own images: defense.root=FOLDER.")


@dataclass
class ReptileStrategy(Strategy):
    """Chooses each round's clients, and adds what its aggregator makes of their updates.

    One instance serves a whole run, under fedmeta's `Server` or under Flower's `Strategy.start`.

    Args:
        rounds: The plan of every round, from round 1.
        memory: What the aggregator and the momentum keep from round to round.
        server_update: Trains on the server's own images, for a rule such as FLTrust.
        seeded: Whether the aggregator's generator follows the task's seed. Real clients know it.
        connect: Makes the roster of a Grid's clients.
    """

    task: Task
    rounds: Sequence[Round]
    aggregator: Aggregator = field(default_factory=WeightedMean)
    _: KW_ONLY
    settings: AggregationConfig = field(default_factory=AggregationConfig)
    memory: Memory = field(default_factory=dict)
    server_update: ServerUpdate = _no_root
    seeded: bool = False
    connect: Callable[[Grid], Roster] = Roster
    cohort: Cohort = field(init=False, repr=False)
    outcome: Outcome = field(init=False, repr=False)  # of the last round
    _roster: Roster | None = field(default=None, init=False, repr=False)

    def roster(self, grid: Grid) -> Roster:
        if self._roster is None or self._roster.grid is not grid:
            self._roster = self.connect(grid)
        return self._roster

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Return a request for each chosen client. Raises `RunError` if too few are there."""
        plan, roster = self.rounds[server_round - 1], self.roster(grid)
        needed, patience = plan.min_replies, plan.patience
        if isinstance(self.aggregator, PrivateMean):
            absent = roster.require(plan.available, needed, replace(patience, stragglers=0))
            chosen = sorted({*self.aggregator.sample(server_round, plan.available), *plan.certain})
            # From here the round must go through, since a retry would tell who was sampled. And
            # by a cut-off for stragglers, one client's speed would decide on another's update.
            needed, patience = 0, Patience(patience.replies)
        else:
            chosen = choose_clients(self.task.seed, server_round, plan.available, plan.per_round)
            absent = roster.require(chosen, needed, replace(patience, stragglers=0))
        nodes = {client: roster.node(client) for client in chosen if client not in absent}
        absent = {client: absent[client] for client in chosen if client in absent}
        weights = messages.unpack(self.task.model, arrays)
        self.cohort = Cohort(plan, weights, nodes, absent, needed, patience)
        settings = ConfigRecord({**messages.settings_record(self.task, plan.settings), **config})
        content = messages.train_request(arrays, settings, server_round)
        return [Message(content, node, "train") for node in nodes.values()]

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Return the new weights and counts of clients, or nothing if too few replies are sound.

        No reply is trusted. Each is read as it arrives, so `replies` may be lazy.
        """
        cohort, model = self.cohort, self.task.model
        # In client order, so that a sum's bits do not depend on who answered first.
        rows = {client: row for row, client in enumerate(cohort.nodes)}
        changes = np.empty((len(rows), model.parameters), np.float32)
        waiting = {node: client for client, node in cohort.nodes.items()}

        def read(row: int, reply: Message) -> int:
            update = messages.read_train_reply(model, reply.content)
            changes[row] = update.change
            return update.examples

        for reply in replies:
            if (client := waiting.pop(reply.metadata.src_node_id, None)) is not None:
                cohort.replies.add(client, reply, partial(read, rows[client]))
        result = Aggregate(accepted=sorted(cohort.replies.sound))
        result.failed = cohort.replies.failed | dict.fromkeys(waiting.values(), "it sent no reply")
        if cohort.has_enough():
            result.screen(
                {client: changes[rows[client]] for client in result.accepted},
                self.settings.max_norm,
            )
            kept = [rows[client] for client in result.accepted]
            self._combine(result, changes if len(kept) == len(changes) else changes[kept])
        weights = self.apply(result).weights
        if result.mean is None:
            return None, None
        counts = MetricRecord({"accepted": len(result.accepted), "rejected": len(result.rejected)})
        return messages.pack(model, weights), counts

    def apply(self, result: Aggregate) -> Outcome:
        """End the round: theta <- theta + rate * the aggregate + momentum * the last step.

        The aggregate may also be a secure sum's.
        """
        weights, number = self.cohort.weights, self.cohort.plan.number
        result.failed |= self.cohort.absent
        if result.mean is not None:
            with np.errstate(over="ignore"):
                step = self.settings.rate * result.mean
                if (last := self.memory.get(_LAST_STEP)) is not None:
                    step += self.settings.momentum * last
                weights = (weights + step).astype(np.float32)
            if not np.isfinite(weights).all():
                raise RunError(f"Round {number}'s updates make the weights overflow.")
            self.remember_step(self.cohort.weights, weights)
        self.outcome = Outcome(number, weights, result)
        return self.outcome

    def remember_step(self, before: Floats, after: Floats) -> None:
        """Momentum follows from the weights alone, so a round that is replayed can restore it."""
        if self.settings.momentum:
            self.memory[_LAST_STEP] = after.astype(np.float64) - before

    def _combine(self, result: Aggregate, changes: Floats) -> None:
        """Set `result.mean` from the accepted clients' `changes`, and note who is rejected."""
        plan, counts, clients = self.cohort.plan, self.cohort.replies.sound, result.accepted
        aggregator = WeightedMean() if plan.undefended else self.aggregator
        cap, weights = 1, self.cohort.weights.view()
        if not isinstance(aggregator, PrivateMean):  # which weighs all alike, and always adds noise
            cap = example_cap(counts.values(), self.settings)
            result.capped = capped(counts, cap)
            if not clients:
                result.mean = np.zeros(len(weights))
                return
        try:
            check_round(aggregator, len(clients))
        except ConfigError as error:
            raise RunError(f"Round {plan.number} has too few updates left. {error}") from error
        changes.flags.writeable = weights.flags.writeable = False
        rng = stream(self.task.seed, "defend", plan.number) if self.seeded else None
        decision = aggregator.aggregate(
            Updates(
                changes=changes,
                clients=tuple(clients),
                examples=[min(counts[client], cap) for client in clients],
                weights=weights,
                round_number=plan.number,
                rng=np.random.default_rng(rng),
                memory=self.memory,
                _tensors=self.task.model.tensors,
                server_update=cache(
                    partial(self.server_update, weights, plan.settings, plan.number)
                ),
            )
        )
        result.mean = np.array(decision.change, np.float64)
        if aggregator.robust:
            self._spare_untrained(result.mean, changes)
        result.screened |= {clients[row]: left_out_by(aggregator) for row in decision.rejected}
        result.accepted = [client for client in clients if client not in result.screened]

    def _spare_untrained(self, mean: NDArray[Any], changes: Floats) -> None:
        """Keep a defence's noise out of the tensors that no client has changed.

        A module may freeze a layer by `torch.no_grad`, which its parameters do not show.
        """
        given = self.task.model.tensors(changes)
        for name, view in self.task.model.tensors(mean).items():
            if not any(change.any() for change in given[name]):
                view[...] = 0

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Ask for nothing: a round's model is measured by the experiment, which has the trigger."""
        return []

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return None

    def summary(self) -> None:
        logging.getLogger("fedmeta").info(
            "Reptile, aggregated by %s", type(self.aggregator).__name__
        )
