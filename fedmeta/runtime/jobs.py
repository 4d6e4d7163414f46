"""What the commands do: start a run, resume one, and evaluate a finished one again."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from datetime import datetime
from itertools import count
from pathlib import Path

from fedmeta.arrays import Floats
from fedmeta.config.compose import Job, amend, restore
from fedmeta.config.overrides import key_of, parse
from fedmeta.config.schema import Config
from fedmeta.errors import ConfigError, DataError, RunError
from fedmeta.evaluation.table import cost, measure_table, table_probes
from fedmeta.files import user_path
from fedmeta.learning.conv4 import Conv4
from fedmeta.learning.engine import Engine, create_engine
from fedmeta.learning.timing import warm_up
from fedmeta.progress import Progress, duration
from fedmeta.result import Result
from fedmeta.runs.checkpoints import load_checkpoint
from fedmeta.runs.folder import Json, Manifest, RunFolder
from fedmeta.runs.report import write_report
from fedmeta.runs.versions import installed_versions
from fedmeta.runtime.experiment import Experiment
from fedmeta.runtime.schedule import make_schedule
from fedmeta.runtime.training import Training
from fedmeta.workers import Workers, available_cores

MACHINE_KEYS = ("workers", "data.root")
_EVALUATE_KEYS = (*MACHINE_KEYS, "engine", "out")
# What a user may type for the same thing, since these are a run's keys.
_EVALUATE_ALIASES = {"task.shots": "eval.shots", "attack.case": "eval.cases", "seed": "eval.seed"}
_CURVE_KEYS = ("eval.every", "eval.curve_episodes")


def start(job: Job, progress: Progress) -> Result:
    chosen = _chosen_folder(job.config)
    experiment = Experiment.prepare(job.config, progress)
    folder = chosen or RunFolder(new_output_folder(job.config))

    arguments = [argument for argument in job.overrides if key_of(argument) not in ("out", "data")]
    if "experiment" not in map(key_of, arguments):
        arguments.insert(0, f"experiment={job.config.preset}")
    command = shlex.join(["fedmeta", "run", f"data={experiment.config.data.name}", *arguments])
    with folder.writing():
        folder.require_unused()
        folder.write_manifest(_manifest(experiment, command))
        return _finish(experiment, folder, progress)


def resume(path: Path, arguments: Sequence[str], progress: Progress) -> Result:
    folder = RunFolder(path)
    manifest = folder.manifest()
    _require_keys(arguments, MACHINE_KEYS, "a resumed run")
    if not folder.finished:
        with folder.writing():
            if not folder.finished:
                _warn_of_upgrades(manifest, progress)
                return _finish(_reopen(manifest, arguments, progress), folder, progress)
    progress.note(f"The run in {path} is already finished.")
    return Result(path, folder.summary())


def evaluate(path: Path, arguments: Sequence[str], progress: Progress) -> Result:
    """Measure a finished run's models again. The results go to a folder of their own."""
    source = RunFolder(path)
    manifest, _ = source.manifest(), source.summary()
    if manifest.evaluation:
        raise RunError(f"{path} holds an evaluation, which has no models. Name the run's folder.")
    arguments = [_unaliased(argument) for argument in arguments]
    _require_keys(arguments, (*_EVALUATE_KEYS, "eval.*"), "an evaluation")
    if curve_keys := set(_CURVE_KEYS) & set(map(key_of, arguments)):
        raise ConfigError(f"{min(curve_keys)} shapes the curves, which only training can measure.")
    experiment = _reopen(manifest, arguments, progress)
    config = experiment.config
    chosen = _chosen_folder(config)
    models, metrics = _models(config, source), source.metrics()
    folder = chosen or RunFolder(_claim(path / "evaluations" / str(n) for n in count(1)))

    with _machine(config, progress) as (engine, workers, step_seconds):
        _announce(config, workers, step_seconds, None, {}, progress)
        evaluator = experiment.evaluator(engine, workers)
        rows = measure_table(config, evaluator, models, progress, {}, lambda _: None)

    kept = [argument for argument in arguments if key_of(argument) != "out"]
    command = f"{manifest.command} out=RUN\n{shlex.join(['fedmeta', 'evaluate', 'RUN', *kept])}"
    own = replace(_manifest(experiment, command), evaluation=True)
    with folder.writing():
        folder.require_unused()
        folder.write_metrics(metrics)
        result = _conclude(experiment, folder, own, models, rows)
        folder.write_manifest(own)  # last, so that `resume` never takes this for a run
    return result


def new_output_folder(config: Config) -> Path:
    name = f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{config.preset}"
    return _claim(Path("outputs", f"{name}_{n}" if n > 1 else name) for n in count(1))


def _chosen_folder(config: Config) -> RunFolder | None:
    if config.out is None:
        return None
    folder = RunFolder(user_path(config.out))
    folder.require_unused()
    return folder


def _claim(candidates: Iterator[Path]) -> Path:
    """Create the first folder that does not exist, even against another process doing the same."""
    while True:
        path = next(candidates)
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            path.mkdir()
        except FileExistsError:
            continue
        return path


def _finish(experiment: Experiment, folder: RunFolder, progress: Progress) -> Result:
    config = experiment.config
    progress.opened(folder.path)
    with _machine(config, progress) as (engine, workers, step_seconds):
        training = Training(experiment, folder, engine, workers, progress)
        if training.latest.round_number:
            progress.note(f"Resuming after round {training.latest.round_number}.")
        measured = folder.measured()
        _announce(config, workers, step_seconds, training, measured, progress)
        training.run()
        models, evaluator = _models(config, folder), experiment.evaluator(engine, workers)
        rows = measure_table(config, evaluator, models, progress, measured, folder.write_measured)
    return _conclude(experiment, folder, folder.manifest(), models, rows)


def _conclude(
    experiment: Experiment,
    folder: RunFolder,
    manifest: Manifest,
    models: dict[str, Floats],
    rows: list[Json],
) -> Result:
    config, model = experiment.config, Conv4(experiment.config.task.ways)
    summary = {
        "dataset": config.data.name,
        "engine": config.engine,
        "parameters": model.parameters,
        "weights_sha256": model.sha256([*models.values()][-1]),
        "episodes": config.eval.episodes,
        "transductive": config.eval.transductive,
        "results": rows,
    }
    folder.write_drawings(experiment.drawings())
    write_report(folder, manifest, config, summary)
    folder.finish(summary)
    return Result(folder.path, folder.summary())


@contextmanager
def _machine(config: Config, progress: Progress) -> Iterator[tuple[Engine, Workers, float]]:
    """Yield a warm engine, the workers, and the seconds that a standard step takes."""
    with progress.task(f"Load the {config.engine} engine", 0):
        engine = create_engine(config.engine, Conv4(config.task.ways))
        step_seconds = warm_up(engine)
    with Workers(config.workers or available_cores()) as workers:
        yield engine, workers, step_seconds


def _announce(
    config: Config,
    workers: Workers,
    step_seconds: float,
    training: Training | None,
    measured: Json,
    progress: Progress,
) -> None:
    probes = table_probes(config, [stage.model for stage in make_schedule(config)])
    steps = sum(cost(config, probe) for key, (_, probe) in probes.items() if key not in measured)
    cores = min(workers.count, available_cores())
    seconds = step_seconds * (steps / cores + (training.steps_per_core(cores) if training else 0))
    progress.note(
        f"{config.preset} on {config.data.name}, {config.engine} engine, workers={workers.count}. "
        f"Estimated time: {duration(seconds)}."
    )


def _models(config: Config, folder: RunFolder) -> dict[str, Floats]:
    model = Conv4(config.task.ways)
    names = [stage.model for stage in make_schedule(config)]
    return {name: load_checkpoint(folder.checkpoint(name), model).weights for name in names}


def _manifest(experiment: Experiment, command: str) -> Manifest:
    return Manifest(
        config=asdict(experiment.config),
        command=command,
        dataset_sha256=experiment.dataset_sha256,
        versions=installed_versions(),
        created=datetime.now().astimezone().isoformat(timespec="seconds"),
    )


def _warn_of_upgrades(manifest: Manifest, progress: Progress) -> None:
    for name, now in installed_versions().items():
        if (then := manifest.versions.get(name, now)) != now:
            progress.warn(
                f"This run began with {name} {then} and goes on with {now}, so its weights may "
                "differ from an unbroken run's."
            )


def _reopen(manifest: Manifest, arguments: Sequence[str], progress: Progress) -> Experiment:
    config = replace(restore(manifest.config), out=None)
    if config.data.root and not Path(config.data.root).exists():
        config.data.root = None  # the run has moved; look where a new run would
    experiment = Experiment.prepare(amend(config, arguments), progress)
    if experiment.dataset_sha256 != manifest.dataset_sha256:
        raise DataError(
            f"This copy of {config.data.name} differs from the one that the run was started on. "
            "Name that copy with data.root=FOLDER."
        )
    return experiment


def _unaliased(argument: str) -> str:
    key, equals, value = argument.partition("=")
    return _EVALUATE_ALIASES.get(key, key) + equals + value


def _require_keys(arguments: Sequence[str], allowed: Sequence[str], what: str) -> None:
    for key in (override.key_or_group for override in parse(arguments)):
        if key not in allowed and f"{key.partition('.')[0]}.*" not in allowed:
            raise ConfigError(f"{key} cannot change in {what}. These can: {', '.join(allowed)}.")
