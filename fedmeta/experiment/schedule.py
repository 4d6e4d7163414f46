"""The rounds of an experiment. Only the experiment knows which of them are attacks."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from fedmeta.attacks.adaptive import step_cost
from fedmeta.attacks.base import Attack
from fedmeta.attacks.catalogue import ATTACKS
from fedmeta.config.schema import Config
from fedmeta.learning.algorithms.reptile import decayed
from fedmeta.server.app import Round
from fedmeta.server.roster import Patience
from fedmeta.server.strategy import Aggregate, choose_clients
from fedmeta.storage.folder import Json

PRETRAIN, ATTACK, RECOVER = "pretrain", "attack", "recover"


@dataclass(frozen=True)
class Stage:
    name: str
    model: str  # what the weights are called at its end
    rounds: list[Round]
    hostile: Collection[int] = ()  # the numbers of the rounds with an attack
    with_norms: bool = False  # whether its record keeps the length of each update

    def is_measured(self, round_number: int, every: int) -> bool:
        """Tell whether the curves have a point at this round."""
        count = round_number - self.rounds[0].number + 1
        # Of attacks in consecutive rounds, only the last is sure of a point.
        ends_attack = round_number in self.hostile and round_number + 1 not in self.hostile
        due = every > 0 and (count % every == 0 or ends_attack)
        return due or count == len(self.rounds)

    def line(self, round_number: int, aggregate: Aggregate) -> Json:
        """Return a round's line of `metrics.jsonl`, without its measures."""
        name = "between" if self.hostile and round_number not in self.hostile else self.name
        line = {"round": round_number, "stage": name, "clients": aggregate.accepted}
        capped = {"capped": aggregate.capped} if aggregate.capped else {}
        norms = {"norms": aggregate.norms} if self.with_norms else {}
        screened = {"screened": sorted(aggregate.screened)} if aggregate.screened else {}
        return line | {"rejected": aggregate.rejected} | screened | capped | norms


def make_schedule(config: Config) -> list[Stage]:
    """Number the rounds from 1, through all stages."""
    return [replace(stage, with_norms=config.reported) for stage in _stages(config)]


def _stages(config: Config) -> list[Stage]:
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
        needed, certain = min(config.min_replies, chosen), config.strikers(number)
        return Round(number, settings, available, chosen, needed, patience, certain)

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
    rate, episodes = recover.outer_rate or rates[-1], recover.episodes or pretrain.episodes
    hostile = [pretrain.rounds + step for step in config.attack_schedule]

    def cohort(number: int) -> range | list[int]:
        if not (strikers := config.strikers(number)):
            return honest
        others = [client for client in honest if client not in strikers]
        if not config.noised:  # under DP the server samples the honest clients, in secret
            places = min(config.per_round - len(strikers), len(others))
            others = choose_clients(config.seed, number, others, places)
        return sorted([*others, *strikers])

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


def first_strike(config: Config, client: int) -> int:
    """Return the round of the first attack by a client that has one."""
    turn = config.attackers[::-1].index(client) // (
        config.attack.per_round or config.attack.attackers
    )
    return config.pretrain.rounds + config.attack_schedule[turn]


def poisoning(config: Config, round_number: int, client: int) -> tuple[int, int]:
    """Return the round in which the model for an attack is poisoned, and by whom."""
    author = config.author(client)
    return (round_number if config.attack.retrain else first_strike(config, author)), author


def poisonings(config: Config, stage: Stage) -> set[tuple[int, int]]:
    return {poisoning(config, n, client) for n in stage.hostile for client in config.strikers(n)}


def inner_steps(config: Config, stage: Stage, plan: Round) -> float:
    """Count the standard steps that a round's clients take between them."""
    honest, attack = plan.settings.episodes * plan.settings.inner_steps, config.attack
    strikers = config.strikers(plan.number)
    needed = {poisoning(config, plan.number, each) for each in strikers}
    poisoners = sum(number == plan.number for number, _ in needed)
    hostile: float = (
        attack.episodes * attack.inner_steps * ATTACKS.get(attack.name, Attack).backdoor
    )
    if attack.name == "adaptive":
        hostile += attack.adaptive.steps * step_cost(config.eval.sanitize)
    return (plan.per_round - len(strikers)) * honest + poisoners * hostile
