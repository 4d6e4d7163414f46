"""A simulation's training stages: clients, a Grid, the ServerApp, and a record of each round."""

from functools import partial

from fedmeta.clients.app import create_client_app
from fedmeta.errors import RunError
from fedmeta.evaluation.table import as_fields, curve_probes
from fedmeta.learning.engine import Engine
from fedmeta.progress import Advance, Progress
from fedmeta.randomness import stream
from fedmeta.runs.checkpoints import Checkpoint, load_checkpoint, save_checkpoint
from fedmeta.runs.folder import Json, RunFolder
from fedmeta.runs.pretrain_cache import PretrainCache
from fedmeta.runtime.experiment import Experiment
from fedmeta.runtime.local_grid import LocalGrid
from fedmeta.runtime.population import Population
from fedmeta.runtime.schedule import ATTACK, PRETRAIN, RECOVER, Stage, inner_steps, make_schedule
from fedmeta.server.app import Outcome, Round, create_server_app, describe
from fedmeta.server.strategy import choose_clients
from fedmeta.workers import Workers

_TITLES = {PRETRAIN: "Pre-train", ATTACK: "Attack", RECOVER: "Benign rounds"}
_SPARSE_CURVES = (
    "The cached pre-training lacks some of the rounds that eval.every asks for, so its curves have "
    "fewer points. The results are the same. For every point, set cache=false."
)


class Training:
    """Takes a run folder from its latest checkpoint to the end of the last round."""

    def __init__(
        self,
        experiment: Experiment,
        folder: RunFolder,
        engine: Engine,
        workers: Workers,
        progress: Progress,
    ) -> None:
        self._folder, self._progress = folder, progress
        self._workers, self._model = workers, engine.model
        self._config = config = experiment.config
        self._evaluator = experiment.evaluator(engine, workers)
        self._population = Population(experiment, folder, engine, workers)
        self.stages = make_schedule(config)

        self.latest = self._last_sound_checkpoint()
        # A kill can fall between a round's metrics and its checkpoint.
        lines = [line for line in folder.metrics() if line["round"] <= self.latest.round_number]
        folder.write_metrics(lines)

        # Weights that a dropped reply has shaped are not what the settings determine.
        usable = config.cache and not any(line["rejected"] for line in lines)
        self._cache = (
            PretrainCache(config, experiment.images.sha256, self._model) if usable else None
        )
        self._pretrained = self._cache.load(config.pretrain.rounds) if self._cache else None

    def run(self) -> None:
        for stage in self.stages:
            rounds = self._remaining(stage)
            if not rounds:
                continue
            total = sum(self._steps(stage, plan) for plan in stage.rounds)
            cached = self._is_cached(stage)
            title = _TITLES[stage.name] + (" (cached)" if cached else "")
            with self._progress.task(title, total, total - self._steps_left(stage)) as advance:
                (self._replay if cached else self._federate)(stage, rounds, advance)

    def steps_per_core(self, cores: int) -> float:
        """Return the standard steps that a core has left to take, the curves' included."""
        honest = self._config.pretrain.meta_batch
        episodes_at_once = {
            stage.name: stage.rounds[0].per_round * honest for stage in self.stages
        } | {ATTACK: self._config.attack.meta_batch}
        return sum(
            self._steps_left(stage) / min(cores, episodes_at_once[stage.name])
            for stage in self.stages
        )

    def _last_sound_checkpoint(self) -> Checkpoint:
        for name in ["latest", *(stage.model for stage in reversed(self.stages))]:
            if self._folder.checkpoint(name).exists():
                try:
                    return load_checkpoint(self._folder.checkpoint(name), self._model)
                except RunError as error:
                    self._progress.warn(f"{error} Its rounds will be trained again.")
        return Checkpoint(self._model.initialize(stream(self._config.seed, "initialize")), 0)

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
        for client in self._config.attackers if rounds and stage.hostile else ():
            if saved := self._population.attack_file(rounds[0].number, client).load():
                steps -= saved.episodes * self._config.attack.inner_steps
        return steps

    def _federate(self, stage: Stage, rounds: list[Round], advance: Advance) -> None:
        def after_round(outcome: Outcome) -> None:
            if stage.hostile and set(self._config.attackers) & set(outcome.rejected):
                raise RunError(f"The attack failed. {describe(outcome.rejected)}")
            if outcome.rejected:
                self._cache = None
                self._progress.warn(f"Round {outcome.round_number}: {describe(outcome.rejected)}")
            checkpoint = Checkpoint(outcome.weights, outcome.round_number)
            measured = stage.is_measured(outcome.round_number, self._config.eval.every)
            if self._cache and stage.name == PRETRAIN and measured:
                self._cache.store(checkpoint)
            self._record(stage, checkpoint, outcome.accepted, outcome.rejected, advance)

        client_app = create_client_app(partial(self._population.client, stage, advance))
        server_app = create_server_app(
            self._model, self.latest.weights, rounds, self._config.seed, after_round
        )
        # More clients than workers are under way, so that the workers' queue never runs dry.
        grid = LocalGrid(client_app, self._config.federation.clients, 4 * self._workers.count)
        try:
            grid.serve(server_app)
        except BaseException:
            self._workers.stop()
            raise
        finally:
            grid.close()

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
                self._record(stage, checkpoint, clients, {}, advance)
            else:
                self._folder.append_metrics(_line(stage, plan.number, clients, {}))

    def _record(
        self,
        stage: Stage,
        checkpoint: Checkpoint,
        clients: list[int],
        rejected: dict[int, str],
        advance: Advance,
    ) -> None:
        line = _line(stage, checkpoint.round_number, clients, rejected)
        if stage.is_measured(checkpoint.round_number, self._config.eval.every):
            accuracy, success, *others = (
                (probe.kind, as_fields(self._evaluator.measure(checkpoint.weights, probe, advance)))
                for probe in curve_probes(self._config)
            )
            line |= accuracy[1] | {"case": success[0]} | success[1] | {"other_cases": dict(others)}
        self._folder.append_metrics(line)
        if checkpoint.round_number == stage.rounds[-1].number:
            save_checkpoint(self._folder.checkpoint(stage.model), self._model, checkpoint)
        save_checkpoint(self._folder.checkpoint("latest"), self._model, checkpoint)
        self.latest = checkpoint


def _line(stage: Stage, number: int, clients: list[int], rejected: dict[int, str]) -> Json:
    name = "between" if stage.hostile and number not in stage.hostile else stage.name
    return {"round": number, "stage": name, "clients": clients, "rejected": rejected}
