"""One model's rounds: asking its clients, starting over, and aggregating securely."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from flwr.app import ConfigRecord
from flwr.serverapp import Grid

from fedmeta.core.arrays import Floats
from fedmeta.core.errors import RunError
from fedmeta.core.progress import Progress
from fedmeta.federation import messages
from fedmeta.federation.defenses.base import Decision
from fedmeta.federation.server.planned import PlannedExchange
from fedmeta.federation.server.roster import DISCONNECTED, Roster
from fedmeta.federation.server.rounds import Outcome, describe

_ATTEMPTS = 3  # at a round that lost clients it needs


@dataclass(frozen=True)
class Federation:
    """Clients that train one model. It calls the strategy as Flower's `Strategy.start` does."""

    exchange: PlannedExchange
    progress: Progress = field(default_factory=Progress)

    @property
    def exchanges(self) -> Sequence[PlannedExchange]:
        return [self.exchange]

    def roster(self, grid: Grid) -> Roster:
        return self.exchange.roster(grid)

    def await_clients(self, grid: Grid, numbers: Sequence[int]) -> None:
        """Give the real clients of these rounds time to connect, before any is chosen."""
        if not (roster := self.roster(grid)).directory:
            plans = [self.exchange.rounds[number - 1] for number in numbers]
            everyone = sorted({client for plan in plans for client in plan.available})
            roster.require(everyone, plans[0].min_replies, plans[0].patience)

    def remember_step(self, before: Floats, after: Floats) -> None:
        self.exchange.remember_step(before, after)

    def run_round(self, grid: Grid, weights: Floats, number: int) -> Outcome:
        """Raises `RunError` if the round gives no model."""
        for attempt in range(1, _ATTEMPTS + 1):
            self._attempt(grid, weights, number)
            current = self.exchange.current
            result = current.result
            if current.stepped is not None:
                return Outcome(number, current.stepped, result)
            if DISCONNECTED not in result.failed.values() or attempt == _ATTEMPTS:
                break
            self.progress.warn(f"Round {number} starts over. {describe(result.failed)}")
        usable, need = len(result.accepted), f"{current.plan.min_replies} (federation.min_replies)"
        if usable >= current.plan.min_replies:
            need = "a majority of each client's neighbours for secure aggregation"
        raise RunError(
            f"Round {number} had {usable} usable replies, and needs {need}. "
            + describe(result.rejected)
        )

    def _attempt(self, grid: Grid, weights: Floats, number: int) -> None:
        exchange, strategy = self.exchange, self.exchange.strategy
        arrays = messages.pack(exchange.task.model, weights)
        requests = list(strategy.configure_train(number, arrays, ConfigRecord(), grid))
        roster, current = exchange.roster(grid), exchange.current
        if exchange.settings.secure:
            from fedmeta.federation.server.secure import secure_mean  # loads Flower's legacy half

            mean = secure_mean(roster, current, exchange.settings, requests[0].content)
            if mean is not None:
                strategy.apply(Decision(mean))
        else:
            replies = roster.send(requests, current.has_enough, current.patience)
            strategy.aggregate_train(number, replies)
