"""Running all the series of an evaluation, so that a stop loses only the one under way."""

from collections.abc import Callable, Mapping

from fedmeta.adapters.adapters import ADAPTERS
from fedmeta.arrays import Floats
from fedmeta.config.schema import Config
from fedmeta.evaluation.evaluator import IMAGES_PER_STEP, Evaluator
from fedmeta.evaluation.table import Json, Series, as_fields, table_series
from fedmeta.evaluation.traces import trace_points, trace_series
from fedmeta.progress import Progress


def steps_left(config: Config, measured: Json) -> float:
    """Return roughly how many standard steps `measure_all` will take."""
    series = _unmeasured(config, measured).values()
    prepared = {}
    for model, probe in series:
        if preparation := (adapter := ADAPTERS[probe.adapter]).preparation:
            images = preparation.cost(probe.adapter_settings(config.eval))
            clients = min(config.eval_clients, probe.episodes)
            prepared[adapter.name, adapter.uses_weights and model] = clients * images
    episodes = sum(probe.cost(config.eval, config.task.ways) for _, probe in series)
    return episodes + sum(prepared.values()) / IMAGES_PER_STEP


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
        distinct = {(model, probe.adapter): probe for model, probe in series.values()}
        requests = {
            request.key: request
            for (model, _), probe in distinct.items()
            for request in evaluator.requests(models[model], probe)
        }
        evaluator.prepare(list(requests.values()), advance)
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
