"""The Flower ServerApp. Its round loop is our own because `Strategy.start` cannot resume."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from flwr.app import Context, Message
from flwr.serverapp import Grid, ServerApp

from fedmeta import messages
from fedmeta.arrays import Floats
from fedmeta.config.schema import AggregationConfig, ReptileConfig, TimeoutConfig
from fedmeta.errors import RunError
from fedmeta.messages import Task
from fedmeta.progress import Progress
from fedmeta.server.aggregators.dp import PrivateAverage
from fedmeta.server.guard import Guard
from fedmeta.server.roster import DISCONNECTED, Directory, Patience, Replies, Roster
from fedmeta.server.strategy import Aggregate, Outcome, ReptileStrategy, choose_clients, example_cap
from fedmeta.storage.released_rounds import ReleasedRounds

_ATTEMPTS = 3  # at a round that lost clients it needs


@dataclass(frozen=True)
class Round:
    number: int
    settings: ReptileConfig  # what clients are asked to do
    available: Sequence[int]
    per_round: int
    min_replies: int
    patience: Patience = field(default_factory=Patience)
    certain: Sequence[int] = ()  # under DP, clients that take part without being sampled


@dataclass(frozen=True)
class Job:
    """What a server is to do, and whom it tells."""

    task: Task
    weights: Floats
    rounds: Sequence[Round]
    after_round: Callable[[Outcome], None]
    aggregation: AggregationConfig = field(default_factory=AggregationConfig)
    connect_seconds: float = TimeoutConfig.connect
    progress: Progress = field(default_factory=Progress)
    dp: PrivateAverage | None = None
    released: ReleasedRounds | None = None
    directory: Directory | None = None
    guard: Guard | None = None


class Server:
    def __init__(self, grid: Grid, job: Job) -> None:
        self._job, self.weights = job, job.weights
        self._roster = Roster(grid, job.connect_seconds, job.progress, job.directory)

    def train(self) -> None:
        """Take the weights through the job's rounds, and report each round's outcome."""
        job = self._job
        for plan in job.rounds:
            if plan is job.rounds[0] and not job.directory:
                self._await_everyone(plan)
            step = partial(self._step, plan)
            outcome = job.released.release(plan.number, step) if job.released else step()
            self.weights, aggregate = outcome.weights, outcome.aggregate
            routine = job.guard and job.guard.reason  # some rules reject in every round
            unusual = {c: why for c, why in aggregate.rejected.items() if why != routine}
            if remarks := describe(unusual | aggregate.capped):
                job.progress.warn(f"Round {plan.number}: {remarks}")
            job.after_round(outcome)

    def deliver(self, last: Round, patience: Patience) -> Replies[dict[str, float]]:
        """Hand every client the model, and return the metrics that each chooses to send."""
        roster = self._roster
        absent = roster.gather(last.available, last.min_replies, patience)
        content = messages.evaluate_request(self._job.task.model, self.weights, last.number)
        replies = roster.exchange(
            [
                Message(content, roster.node(c), "evaluate")
                for c in last.available
                if c not in absent
            ],
            lambda reply: messages.read_evaluate_reply(reply.content),
            len(last.available),  # each has its own model to sanitize, so nobody is a straggler
            patience,
        )
        replies.failed |= absent
        return replies

    def disclosed(
        self, replies: Replies[dict[str, float]]
    ) -> tuple[dict[int, float], dict[int, int]]:
        """Return, by client, the accuracies and example counts that `deliver` learnt of."""
        shared = replies.sound.items()
        accuracy = {client: told["accuracy"] for client, told in shared if "accuracy" in told}
        return accuracy, {client: self._roster.examples(client) for client in replies.sound}

    def _await_everyone(self, first: Round) -> None:
        everyone = sorted({client for plan in self._job.rounds for client in plan.available})
        self._await(everyone, first.min_replies, first.patience)

    def _await(self, clients: Sequence[int], needed: int, patience: Patience) -> dict[int, str]:
        """Return those who are absent, and why."""
        absent = self._roster.gather(clients, needed, patience)
        if (present := len(clients) - len(absent)) < needed:
            raise RunError(
                f"{present} of {len(clients)} clients can take part, and a round needs "
                f"{needed} (federation.min_replies). {describe(absent)}"
            )
        return absent

    def _step(self, plan: Round) -> Outcome:
        dp = self._job.dp
        aggregate = self._attempt_privately(plan, dp) if dp else self._attempt_until_sound(plan)
        assert aggregate.mean is not None
        with np.errstate(over="ignore"):
            weights = (self.weights + aggregate.mean).astype(np.float32)
        if not np.isfinite(weights).all():
            raise RunError(f"Round {plan.number}'s updates make the weights overflow.")
        return Outcome(plan.number, weights, aggregate)

    def _attempt_privately(self, plan: Round, dp: PrivateAverage) -> Aggregate:
        """Once clients are sampled the round goes through, since a retry would tell who was."""
        job = self._job
        absent = self._await(plan.available, plan.min_replies, replace(plan.patience, stragglers=0))
        chosen = sorted({*dp.sample(plan.number, plan.available), *plan.certain})
        strategy, requests = self._requests(plan, [c for c in chosen if c not in absent])
        # No cut-off for stragglers: by it, one client's speed would decide on another's update.
        patience = Patience(plan.patience.replies)
        replies = self._roster.exchange(requests, strategy.read, len(requests), patience)
        parameters, max_norm = job.task.model.parameters, job.aggregation.max_norm
        aggregate = dp.average(plan.number, replies.sound, parameters, max_norm)
        aggregate.failed = replies.failed | {c: absent[c] for c in chosen if c in absent}
        return aggregate

    def _attempt_until_sound(self, plan: Round) -> Aggregate:
        chosen = choose_clients(self._job.task.seed, plan.number, plan.available, plan.per_round)
        needed = plan.min_replies
        for attempt in range(1, _ATTEMPTS + 1):
            absent = self._roster.gather(chosen, needed, replace(plan.patience, stragglers=0))
            present = [client for client in chosen if client not in absent]
            if len(present) < needed:
                aggregate = Aggregate(accepted=present, failed=absent)
                break
            aggregate = self._attempt(plan, present)
            lost = DISCONNECTED in aggregate.failed.values()
            aggregate.failed |= absent
            if aggregate.mean is not None:
                return aggregate
            if not lost or attempt == _ATTEMPTS:
                break
            self._job.progress.warn(
                f"Round {plan.number} starts over. {describe(aggregate.failed)}"
            )
        usable = len(aggregate.accepted)
        need = f"{needed} (federation.min_replies)"
        if usable >= needed:
            need = "a majority of each client's neighbours for secure aggregation"
        raise RunError(
            f"Round {plan.number} had {usable} usable replies, and needs {need}. "
            + describe(aggregate.rejected)
        )

    def _requests(self, plan: Round, clients: list[int]) -> tuple[ReptileStrategy, list[Message]]:
        job, roster = self._job, self._roster
        strategy = ReptileStrategy(
            job.task.model,
            {client: roster.node(client) for client in clients},
            per_round=len(clients),
            min_replies=plan.min_replies,
            seed=job.task.seed,
            settings=job.aggregation,
        )
        arrays = messages.pack(job.task.model, self.weights)
        settings = messages.settings_record(job.task, plan.settings)
        return strategy, list(strategy.configure_train(plan.number, arrays, settings, roster.grid))

    def _attempt(self, plan: Round, clients: list[int]) -> Aggregate:
        roster, (strategy, requests) = self._roster, self._requests(plan, clients)
        if self._job.aggregation.name == "secure":
            from fedmeta.server.secure import secure_average  # loads Flower's legacy half

            return secure_average(roster, strategy, requests[0].content, plan.patience)
        replies = roster.exchange(requests, strategy.read, plan.min_replies, plan.patience)
        aggregate = replace(strategy.average(replies.sound), failed=replies.failed)
        if not (guard := self._job.guard) or aggregate.mean is None:
            return aggregate
        cap = example_cap((each.examples for each in replies.sound.values()), strategy.settings)
        return guard.decide(aggregate, replies.sound, cap, self.weights, plan.settings, plan.number)


def create_server_app(job: Job) -> ServerApp:
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        Server(grid, job).train()

    return app


def describe(reasons: dict[int, str]) -> str:
    return " ".join(f"Client {client}: {reason}." for client, reason in sorted(reasons.items()))
