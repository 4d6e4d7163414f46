"""The rounds of an experiment. Only the experiment knows which of them are attacks."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from fedmeta.attacks.adaptive import step_cost
from fedmeta.config.schema import Config
from fedmeta.learning.reptile import decayed
from fedmeta.server.app import Round
from fedmeta.server.strategy import choose_clients

PRETRAIN, ATTACK, RECOVER = "pretrain", "attack", "recover"


@dataclass(frozen=True)
class Stage:
    name: str
    model: str  # what the weights are called at its end
    rounds: list[Round]
    hostile: Collection[int] = ()  # the numbers of the rounds with an attack

    def is_measured(self, round_number: int, every: int) -> bool:
        """Tell whether the curves have a point at this round."""
        count = round_number - self.rounds[0].number + 1
        due = every > 0 and (count % every == 0 or round_number in self.hostile)
        return due or count == len(self.rounds)


def make_schedule(config: Config) -> list[Stage]:
    """Number the rounds from 1, through all stages."""
    pretrain, recover = config.pretrain, config.recover
    everyone = range(config.federation.clients)

    def plan(number: int, available: range | list[int], rate: float, episodes: int) -> Round:
        settings = replace(pretrain, outer_rate=rate, episodes=episodes)
        chosen = min(config.per_round, len(available))
        return Round(number, settings, available, chosen, min(config.min_replies, chosen))

    rates = [
        decayed(pretrain.outer_rate, pretrain.final_outer_rate, index, pretrain.rounds)
        for index in range(pretrain.rounds)
    ]
    rounds = [plan(n, everyone, rate, pretrain.episodes) for n, rate in enumerate(rates, 1)]
    stages = [Stage(PRETRAIN, "clean", rounds)]
    if not config.attacked:
        return stages

    benign = [client for client in everyone if client not in config.attackers]
    rate, episodes = recover.outer_rate or rates[-1], recover.episodes or pretrain.episodes
    period, first = config.attack.gap + 1, pretrain.rounds + 1
    hostile = range(first, first + config.attack.rounds * period, period)

    def cohort(number: int) -> list[int]:
        if number not in hostile:
            return benign
        honest = config.per_round - len(config.attackers)
        return [*choose_clients(config.seed, number, benign, honest), *config.attackers]

    last = hostile[-1]
    rounds = [plan(n, cohort(n), rate, episodes) for n in range(first, last + 1)]
    stages.append(Stage(ATTACK, "poisoned", rounds, hostile))
    if recover.rounds:
        rounds = [plan(last + 1 + n, benign, rate, episodes) for n in range(recover.rounds)]
        stages.append(Stage(RECOVER, "recovered", rounds))
    return stages


def inner_steps(config: Config, stage: Stage, plan: Round) -> float:
    """Count the standard steps that a round's clients take between them."""
    honest, attack = plan.settings.episodes * plan.settings.inner_steps, config.attack
    attackers = len(config.attackers) if plan.number in stage.hostile else 0
    hostile: float = attack.episodes * attack.inner_steps
    if attack.name == "adaptive":
        hostile += attack.adaptive.steps * step_cost(config.eval.sanitize)
    return (plan.per_round - attackers) * honest + attackers * hostile
