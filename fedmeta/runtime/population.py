"""A simulation's clients, each in its role."""

from dataclasses import dataclass

from fedmeta.attacks.adaptive import AdaptiveAttack
from fedmeta.attacks.backdoor import PoisonedEpisodes, replacing_boost
from fedmeta.clients.benign import BenignClient
from fedmeta.clients.poisoning import PoisoningClient, Strike
from fedmeta.learning.engine import Engine
from fedmeta.progress import Advance
from fedmeta.runs.checkpoints import AttackFile
from fedmeta.runs.folder import RunFolder
from fedmeta.runtime.experiment import Experiment
from fedmeta.runtime.schedule import Stage
from fedmeta.server.app import Round
from fedmeta.workers import Workers


@dataclass(frozen=True)
class Population:
    experiment: Experiment
    folder: RunFolder
    engine: Engine
    workers: Workers

    def client(self, stage: Stage, advance: Advance, index: int) -> BenignClient:
        config, split = self.experiment.config, self.experiment.split
        honest = BenignClient(
            index=index,
            data=split.clients[index],
            shots=config.task.shots,
            seed=config.seed,
            engine=self.engine,
            workers=self.workers,
            advance=advance,
        )
        if index not in config.attackers or not stage.hostile:
            return honest
        trigger = self.experiment.trigger
        episodes = PoisonedEpisodes.of_attacker(split, index, trigger, config.task.ways)
        adaptive = AdaptiveAttack(
            self.engine, episodes, config.attack.adaptive, config.eval.sanitize
        )
        return PoisoningClient(
            **vars(honest),
            attack=config.attack,
            strikes={
                plan.number: Strike(self._boost(plan), self.attack_file(plan.number, index))
                for plan in stage.rounds
                if plan.number in stage.hostile
            },
            episodes=episodes,
            adaptive=adaptive if config.attack.name == "adaptive" else None,
        )

    def attack_file(self, round_number: int, client: int) -> AttackFile:
        config = self.experiment.config
        first = (round_number, client) == (config.pretrain.rounds + 1, config.attackers[-1])
        name = "attacker" if first else f"attacker-{round_number}-{client}"
        return AttackFile(self.folder.checkpoint(name), self.engine.model)

    def _boost(self, plan: Round) -> float:
        config, clients = self.experiment.config, self.experiment.split.clients
        hostile, everyone = (
            sum(clients[index].examples for index in group)
            for group in (config.attackers, plan.available)
        )
        return config.attack.boost or replacing_boost(hostile, everyone)
