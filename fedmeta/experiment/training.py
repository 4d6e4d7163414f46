"""A simulation's training stages: the ServerApp's job, and a record of each round."""

from contextlib import nullcontext
from dataclasses import replace

from fedmeta.clients.poisoning import AttackStore
from fedmeta.config.schema import Config
from fedmeta.errors import RunError
from fedmeta.evaluation.table import as_fields, curve_probes
from fedmeta.experiment.privacy import RunPrivacy
from fedmeta.experiment.schedule import (
    ATTACK,
    PRETRAIN,
    RECOVER,
    Stage,
    first_strike,
    inner_steps,
    make_schedule,
    poisonings,
)
from fedmeta.experiment.setup import Experiment
from fedmeta.learning.models.base import Model
from fedmeta.progress import Advance, Progress
from fedmeta.randomness import stream
from fedmeta.runtime.machines import Machine
from fedmeta.server.app import Job, Round, create_server_app, describe
from fedmeta.server.strategy import Aggregate, Outcome, choose_clients
from fedmeta.storage.attack_cache import CachedAttack
from fedmeta.storage.checkpoints import (
    AttackFile,
    Checkpoint,
    DefenseMemory,
    load_checkpoint,
    save_checkpoint,
)
from fedmeta.storage.folder import RunFolder
from fedmeta.storage.pretrain_cache import PretrainCache

_TITLES = {PRETRAIN: "Pre-train", ATTACK: "Attack", RECOVER: "Benign rounds"}
_SPARSE_CURVES = (
    "The cached pre-training lacks some of the rounds that eval.every asks for, so its curves have "
    "fewer points. The results are the same. For every point, set cache=false."
)


def rewind(folder: RunFolder, config: Config, model: Model, progress: Progress) -> Checkpoint:
    """Take a folder's record back to its last sound checkpoint, and return that."""
    latest = Checkpoint(model.initialize(stream(config.seed, "initialize")), 0)
    for name in ["latest", *reversed(config.models)]:
        if folder.checkpoint(name).exists():
            try:
                latest = load_checkpoint(folder.checkpoint(name), model)
                break
            except RunError as error:
                progress.warn(f"{error} Its rounds will be trained again.")
    # A kill can fall between a round's metrics and its checkpoint.
    folder.write_metrics(
        [line for line in folder.metrics() if line["round"] <= latest.round_number]
    )
    return latest


class Training:
    """Takes a run folder from its latest checkpoint to the end of the last round."""

    def __init__(
        self,
        experiment: Experiment,
        folder: RunFolder,
        machine: Machine,
        progress: Progress,
        privacy: RunPrivacy,
    ) -> None:
        self._privacy = privacy
        self._experiment, self._folder, self._progress = experiment, folder, progress
        self._machine, self._model = machine, experiment.model
        self._config = config = experiment.config
        self._evaluator = machine.evaluator(experiment)
        self.stages = make_schedule(config)

        self.latest = rewind(folder, config, self._model, progress)
        lines = folder.metrics()

        # Weights that a dropped reply has shaped are not what the settings determine.
        dropped = any(line["rejected"] for line in lines if line["stage"] == PRETRAIN)
        usable = config.cache and machine.on_cpu and not dropped
        # The cache keeps no noise, no defence's decisions, and no norms for a private report.
        usable = usable and not (config.noised or config.reported or config.guards_pretraining)
        self._cache = (
            PretrainCache(config, experiment.images.sha256, self._model) if usable else None
        )
        self._pretrained = self._load_pretrained()

        self._guard = experiment.guard()
        self._memory = DefenseMemory(folder.checkpoint("latest").parent)
        if self._guard:
            self._guard.memory.update(self._memory.load(self.latest.round_number))

    def run(self) -> None:
        for stage in self.stages:
            if not (rounds := self._remaining(stage)):
                continue
            shared = self._cache if stage.name == PRETRAIN and not self._pretrained else None
            with shared.claim() if shared else nullcontext():
                self._pretrained = self._pretrained or self._load_pretrained()
                if not self._is_cached(stage):
                    self._run_stage(stage, rounds)
            if self._is_cached(stage):
                self._run_stage(stage, rounds)

    def steps_per_core(self) -> float:
        """Return the standard steps that a core has left to take, the curves' included."""
        config, machine = self._config, self._machine

        def busy_cores(stage: Stage) -> int:
            if stage.name == ATTACK and len(stage.rounds) == 1:
                return min(machine.cores_per_client, config.attack.meta_batch)
            each = min(machine.cores_per_client, config.pretrain.meta_batch)
            return min(machine.cores, stage.rounds[0].per_round * each)

        return sum(self._steps_left(stage) / busy_cores(stage) for stage in self.stages)

    def _run_stage(self, stage: Stage, rounds: list[Round]) -> None:
        total = sum(self._steps(stage, plan) for plan in stage.rounds)
        cached = self._is_cached(stage)
        title = _TITLES[stage.name] + (" (cached)" if cached else "")
        with self._progress.task(title, total, total - self._steps_left(stage)) as advance:
            (self._replay if cached else self._federate)(stage, rounds, advance)

    def _load_pretrained(self) -> Checkpoint | None:
        return self._cache.load(self._config.pretrain.rounds) if self._cache else None

    def _attack_store(self, round_number: int, client: int) -> AttackStore:
        config, experiment = self._config, self._experiment
        first = (round_number, client) == (config.pretrain.rounds + 1, config.attackers[-1])
        name = "attacker" if first else f"attacker-{round_number}-{client}"
        own = AttackFile(self._folder.checkpoint(name), self._model)
        is_first = round_number == first_strike(config, client)
        if not (is_first and config.cache and self._machine.on_cpu):
            return own
        picture = b"" if experiment.picture is None else experiment.picture.tobytes()
        data = [experiment.images.sha256, picture.hex()]
        return CachedAttack(own, config, data, round_number, client, lambda: self.latest)

    def _remaining(self, stage: Stage) -> list[Round]:
        return [plan for plan in stage.rounds if plan.number > self.latest.round_number]

    def _is_cached(self, stage: Stage) -> bool:
        return stage.name == PRETRAIN and self._pretrained is not None

    def _steps(self, stage: Stage, plan: Round) -> float:
        steps: float = 0 if self._is_cached(stage) else inner_steps(self._config, stage, plan)
        if stage.is_measured(plan.number, self._config.eval.every):
            settings, ways = self._config.eval, self._model.ways
            steps += sum(probe.cost(settings, ways) for probe in curve_probes(self._config))
        return steps

    def _steps_left(self, stage: Stage) -> float:
        rounds = self._remaining(stage)
        steps = sum(self._steps(stage, plan) for plan in rounds)
        for number, client in poisonings(self._config, stage):
            is_next = rounds and number == rounds[0].number
            if is_next and (saved := self._attack_store(number, client).load()):
                steps -= saved.episodes * self._config.attack.inner_steps
        return steps

    def _federate(self, stage: Stage, rounds: list[Round], advance: Advance) -> None:
        config = self._config

        def after_round(outcome: Outcome) -> None:
            aggregate = outcome.aggregate
            if set(config.strikers(outcome.round_number)) & set(aggregate.failed):
                failure = f"The attack failed. {describe(aggregate.failed)}"
                if config.dp.name != "gaussian":
                    raise RunError(failure)
                self._progress.warn(f"{failure} Its round is released, so the run goes on.")
            if aggregate.rejected:
                self._cache = None
            checkpoint = Checkpoint(outcome.weights, outcome.round_number)
            measured = stage.is_measured(outcome.round_number, config.eval.every)
            if self._cache and stage.name == PRETRAIN and measured:
                self._cache.store(checkpoint)
            self._record(stage, checkpoint, aggregate, advance)

        job = Job(
            self._experiment.task,
            self.latest.weights,
            rounds,
            after_round,
            replace(config.aggregation, max_examples=self._experiment.example_cap),
            config.timeout.connect,
            self._progress,
            self._privacy.average(),
            self._privacy.released(self._model),
            self._experiment.locate,
            self._guard if stage.name != PRETRAIN or config.guards_pretraining else None,
        )
        stores = {key: self._attack_store(*key) for key in poisonings(config, stage)}
        with self._machine.grid(self._experiment, stage, stores, advance) as grid:
            grid.serve(create_server_app(job))

    def _replay(self, stage: Stage, rounds: list[Round], advance: Advance) -> None:
        """Record pre-training from the cache. Curves are measured anew, as their settings vary."""
        for plan in rounds:
            clients = choose_clients(self._config.seed, plan.number, plan.available, plan.per_round)
            checkpoint = self._pretrained if plan is rounds[-1] else None
            if self._cache and stage.is_measured(plan.number, self._config.eval.every):
                checkpoint = checkpoint or self._cache.load(plan.number)
                if not checkpoint:
                    self._progress.warn(_SPARSE_CURVES)
            if checkpoint:
                self._record(stage, checkpoint, Aggregate(accepted=clients), advance)
            else:
                self._folder.append_metrics(stage.line(plan.number, Aggregate(accepted=clients)))

    def _record(
        self, stage: Stage, checkpoint: Checkpoint, aggregate: Aggregate, advance: Advance
    ) -> None:
        line = stage.line(checkpoint.round_number, aggregate)
        if stage.is_measured(checkpoint.round_number, self._config.eval.every):
            accuracy, success, *others = (
                (probe.kind, as_fields(self._evaluator.measure(checkpoint.weights, probe, advance)))
                for probe in curve_probes(self._config)
            )
            line |= accuracy[1] | {"case": success[0]} | success[1] | {"other_cases": dict(others)}
        self._folder.append_metrics(line)
        if self._guard:
            self._memory.save(checkpoint.round_number, self._guard.memory)
        if checkpoint.round_number == stage.rounds[-1].number:
            save_checkpoint(self._folder.checkpoint(stage.model), self._model, checkpoint)
        save_checkpoint(self._folder.checkpoint("latest"), self._model, checkpoint)
        if checkpoint.round_number > stage.rounds[0].number:  # a stage's end keeps its own
            self._memory.discard(checkpoint.round_number - 1)
        self.latest = checkpoint
