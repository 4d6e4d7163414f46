"""The rounds of an experiment. Only the experiment knows which of them are attacks."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from fedmeta.attacks.base import ATTACKS
from fedmeta.config.schema import Config
from fedmeta.federation.server.rounds import Patience, Round, choose_clients
from fedmeta.learning.state import decayed

PRETRAIN, ATTACK, RECOVER = "pretrain", "attack", "recover"


@dataclass(frozen=True)
class Stage:
    name: str
    model: str  # what the weights are called at its end
    rounds: list[Round]
    hostile: Collection[int] = ()  # the numbers of the rounds with an attack

    @property
    def end(self) -> int:
        """The number of its last round. Only pre-training can have none, and then ends at 0."""
        return self.rounds[-1].number if self.rounds else 0

    def is_measured(self, round_number: int, every: int) -> bool:
        """Tell whether the curves have a point at this round."""
        count = round_number - self.rounds[0].number + 1
        # Of attacks in consecutive rounds, only the last is sure of a point.
        ends_attack = round_number in self.hostile and round_number + 1 not in self.hostile
        due = every > 0 and (count % every == 0 or ends_attack)
        return due or count == len(self.rounds)


def make_schedule(config: Config) -> list[Stage]:
    """Return the stages. Their rounds are numbered from 1, through all of them."""
    pretrain, recover = config.pretrain, config.recover
    everyone = range(config.federation.clients)

    def plan(
        stage: str, number: int, available: range | list[int], rate: float, episodes: int
    ) -> Round:
        settings = replace(pretrain, outer_rate=rate, episodes=episodes)
        chosen = min(config.per_round, len(available))
        # An attacker is always the last to reply, and is the point of its round.
        stragglers = None if stage == ATTACK else config.timeout.stragglers
        patience = Patience(getattr(config.timeout, stage), stragglers)
        needed, certain = min(config.min_replies, chosen), config.attackers_in(number)
        undefended = stage == PRETRAIN and config.has_robust_rule and not config.guards_pretraining
        return Round(number, settings, available, chosen, needed, patience, certain, undefended)

    rates = [
        decayed(pretrain.outer_rate, pretrain.final_outer_rate, index, pretrain.rounds)
        for index in range(pretrain.rounds)
    ]
    rounds = [
        plan(PRETRAIN, n, everyone, rate, pretrain.episodes) for n, rate in enumerate(rates, 1)
    ]
    stages = [Stage(PRETRAIN, "clean", rounds)]
    if not config.attacked:
        return stages

    honest = everyone if config.attack.stay else range(config.attackers[0])
    rate = recover.outer_rate or (rates[-1] if rates else pretrain.outer_rate)
    episodes = recover.episodes or pretrain.episodes
    hostile = [pretrain.rounds + step for step in config.attack_schedule]

    def cohort(number: int) -> range | list[int]:
        if not (attackers := config.attackers_in(number)):
            return honest
        others = [client for client in honest if client not in attackers]
        if not config.noised:  # under DP the server samples the honest clients, in secret
            places = min(config.per_round - len(attackers), len(others))
            others = choose_clients(config.seed, number, others, places)
        return sorted([*others, *attackers])

    last = hostile[-1]
    rounds = [
        plan(ATTACK if n in hostile else RECOVER, n, cohort(n), rate, episodes)
        for n in range(pretrain.rounds + 1, last + 1)
    ]
    stages.append(Stage(ATTACK, "poisoned", rounds, hostile))
    if recover.rounds:
        rounds = [
            plan(RECOVER, last + 1 + n, honest, rate, episodes) for n in range(recover.rounds)
        ]
        stages.append(Stage(RECOVER, "recovered", rounds))
    return stages


def first_attack(config: Config, client: int) -> int:
    """Return the round of the first attack by a client that has one."""
    turn = config.attackers[::-1].index(client) // (
        config.attack.per_round or config.attack.attackers
    )
    return config.pretrain.rounds + config.attack_schedule[turn]


def poisoning(config: Config, round_number: int, client: int) -> tuple[int, int]:
    """Return the round in which the model for an attack is poisoned, and by whom."""
    author = config.author(client)
    return (round_number if config.attack.retrain else first_attack(config, author)), author


def poisonings(config: Config, stage: Stage) -> set[tuple[int, int]]:
    return {
        poisoning(config, n, client) for n in stage.hostile for client in config.attackers_in(n)
    }


def inner_steps(config: Config, stage: Stage, plan: Round) -> float:
    """Count the standard steps that a round's clients take between them."""
    honest, attack = plan.settings.episodes * plan.settings.episode_cost, config.attack
    attackers = config.attackers_in(plan.number)
    needed = {poisoning(config, plan.number, each) for each in attackers}
    poisoners = sum(number == plan.number for number, _ in needed)
    hostile = attack.episodes * attack.episode_cost if ATTACKS[attack.name].plants_backdoor else 0
    return (plan.per_round - len(attackers)) * honest + poisoners * hostile
