"""Running all the series of an evaluation, so that a stop loses only the one under way."""

from collections.abc import Callable, Mapping

from fedmeta.arrays import Floats
from fedmeta.config.schema import Config
from fedmeta.evaluation.evaluator import Evaluator
from fedmeta.evaluation.intervals import as_fields
from fedmeta.experiment.table import Series, table_series
from fedmeta.experiment.traces import trace_points, trace_series
from fedmeta.files import Json
from fedmeta.progress import Progress


def steps_left(config: Config, measured: Json) -> float:
    """Return roughly how many standard steps `measure_all` will take."""
    series = _unmeasured(config, measured).values()
    prepared = {
        (probe.adapter.name, probe.adapter.uses_weights and model): (
            min(config.eval_clients, probe.episodes) * probe.adapter.preparation_cost()
        )
        for model, probe in series
    }
    return sum(probe.cost(config.task.ways) for _, probe in series) + sum(prepared.values())


def measure_all(
    config: Config,
    evaluator: Evaluator,
    models: Mapping[str, Floats],
    progress: Progress,
    measured: Json,
    save: Callable[[Json], None],
) -> Json:
    """Return `measured` with every series in it. `save` gets it after each new one."""
    series, total = _unmeasured(config, measured), steps_left(config, {})
    with progress.task("Evaluate", total, total - steps_left(config, measured)) as advance:
        # All at once, since one model has too few clients to fill the cores.
        distinct = {(model, probe.adapter.name): probe for model, probe in series.values()}
        wanted = {
            each.key: each
            for (model, _), probe in distinct.items()
            for each in evaluator.preparations(models[model], probe)
        }
        evaluator.prepare(list(wanted.values()), advance)
        for key, (model, probe) in series.items():
            if probe.stops:
                scores = evaluator.score(models[model], probe, advance)
                measured = measured | {key: trace_points(probe, scores, evaluator.clients)}
            else:
                estimates = evaluator.measure(models[model], probe, advance)
                measured = measured | {key: as_fields(estimates)}
            save(measured)
    return measured


def _unmeasured(config: Config, measured: Json) -> Series:
    series = table_series(config) | trace_series(config)
    return {key: each for key, each in series.items() if key not in measured}
