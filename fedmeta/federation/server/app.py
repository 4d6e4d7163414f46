"""The round loop, and the ServerApp around it.

It calls the strategy as Flower's `Strategy.start` does. Unlike that, it can begin at any round,
stop waiting for stragglers, start a round over, and aggregate securely.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from flwr.app import ConfigRecord, Context
from flwr.serverapp import Grid, ServerApp

from fedmeta.core.arrays import Floats
from fedmeta.core.errors import RunError
from fedmeta.core.progress import Progress
from fedmeta.federation import messages
from fedmeta.federation.defenses.base import Decision
from fedmeta.federation.server.planned import PlannedExchange
from fedmeta.federation.server.roster import DISCONNECTED
from fedmeta.federation.server.rounds import Outcome, Round, describe

_ATTEMPTS = 3  # at a round that lost clients it needs

# Of a round's number and the function that runs it. It may return an earlier outcome instead.
Release = Callable[[int, Callable[[], Outcome]], Outcome]


@dataclass(frozen=True)
class Server:
    exchange: PlannedExchange
    record: Callable[[Outcome], None]  # is called after each round
    progress: Progress = field(default_factory=Progress)
    release: Release | None = None  # under DP, keeps a round from being drawn twice

    def app(self, weights: Floats, rounds: Sequence[Round]) -> ServerApp:
        """Return a ServerApp that calls `train`."""
        app = ServerApp()

        @app.main()
        def main(grid: Grid, context: Context) -> None:
            self.train(grid, weights, rounds)

        return app

    def train(self, grid: Grid, weights: Floats, rounds: Sequence[Round]) -> Floats:
        """Take `weights` through some of the planned rounds, and return the last ones."""
        roster, routine = self.exchange.roster(grid), self.exchange.left_out
        if rounds and not roster.directory:
            everyone = sorted({client for plan in rounds for client in plan.available})
            roster.require(everyone, rounds[0].min_replies, rounds[0].patience)
        for plan in rounds:
            run = partial(self._round, grid, weights, plan)
            outcome = self.release(plan.number, run) if self.release else run()
            if self.release:  # it may be an earlier one, which the strategy has not seen
                self.exchange.remember_step(weights, outcome.weights)
            weights, result = outcome.weights, outcome.aggregate
            # Some rules reject updates in every round, which is no news.
            unusual = {client: why for client, why in result.rejected.items() if why != routine}
            if remarks := describe(unusual | result.capped):
                self.progress.warn(f"Round {plan.number}: {remarks}")
            self.record(outcome)
        return weights

    def _round(self, grid: Grid, weights: Floats, plan: Round) -> Outcome:
        for attempt in range(1, _ATTEMPTS + 1):
            self._attempt(grid, weights, plan)
            result = self.exchange.current.result
            if (stepped := self.exchange.current.stepped) is not None:
                return Outcome(plan.number, stepped, result)
            if DISCONNECTED not in result.failed.values() or attempt == _ATTEMPTS:
                break
            self.progress.warn(f"Round {plan.number} starts over. {describe(result.failed)}")
        usable, need = len(result.accepted), f"{plan.min_replies} (federation.min_replies)"
        if usable >= plan.min_replies:
            need = "a majority of each client's neighbours for secure aggregation"
        raise RunError(
            f"Round {plan.number} had {usable} usable replies, and needs {need}. "
            + describe(result.rejected)
        )

    def _attempt(self, grid: Grid, weights: Floats, plan: Round) -> None:
        exchange, strategy = self.exchange, self.exchange.strategy
        arrays = messages.pack(exchange.task.model, weights)
        requests = list(strategy.configure_train(plan.number, arrays, ConfigRecord(), grid))
        roster, current = exchange.roster(grid), exchange.current
        if exchange.settings.secure:
            from fedmeta.federation.server.secure import secure_mean  # loads Flower's legacy half

            mean = secure_mean(roster, current, exchange.settings, requests[0].content)
            if mean is not None:
                strategy.apply(Decision(mean))
        else:
            replies = roster.send(requests, current.has_enough, current.patience)
            strategy.aggregate_train(plan.number, replies)
