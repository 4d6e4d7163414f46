"""The rounds of an experiment. Only the experiment knows that one of them is an attack."""

from dataclasses import dataclass, replace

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

    def is_measured(self, round_number: int, every: int) -> bool:
        """Tell whether the curves have a point at this round."""
        count = round_number - self.rounds[0].number + 1
        return count == len(self.rounds) or (every > 0 and count % every == 0)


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
    if not config.attacked or config.attacker is None:
        return stages

    benign = [client for client in everyone if client != config.attacker]
    rate, episodes = recover.outer_rate or rates[-1], recover.episodes or pretrain.episodes
    attack = pretrain.rounds + 1
    cohort = [*choose_clients(config.seed, attack, benign, config.per_round - 1), config.attacker]
    stages.append(Stage(ATTACK, "poisoned", [plan(attack, cohort, rate, episodes)]))
    if recover.rounds:
        rounds = [plan(attack + 1 + n, benign, rate, episodes) for n in range(recover.rounds)]
        stages.append(Stage(RECOVER, "recovered", rounds))
    return stages


def inner_steps(config: Config, stage: Stage, plan: Round) -> int:
    """Count the steps that a round's clients take between them."""
    honest = plan.settings.episodes * plan.settings.inner_steps
    if stage.name == ATTACK:
        return (plan.per_round - 1) * honest + config.attack.episodes * config.attack.inner_steps
    return plan.per_round * honest
