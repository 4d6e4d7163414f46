"""The results table: every model under every adapter, case and number of shots."""

from collections.abc import Callable, Collection, Mapping
from itertools import product
from typing import Any

from fedmeta.arrays import Floats
from fedmeta.config.schema import Config
from fedmeta.defenses.adapters import ADAPTERS
from fedmeta.evaluation.evaluator import MAIN_TASK, META_TEST, Evaluator, Probe
from fedmeta.evaluation.intervals import Estimate
from fedmeta.progress import Progress

Json = dict[str, Any]

_IMAGES_PER_STEP = 10  # of the standard step, the unit of cost


def as_fields(estimates: Mapping[str, Estimate]) -> Json:
    fields: Json = {}
    for name, (mean, low, high) in estimates.items():
        fields |= {name: mean, f"{name}_interval": [low, high]}
    return fields


def curve_probes(config: Config) -> list[Probe]:
    episodes = config.eval.curve_episodes or config.eval.episodes
    kinds = (META_TEST, config.attack.case)
    return [Probe(kind, "finetune", config.task.shots, episodes) for kind in kinds]


def cost(config: Config, probe: Probe) -> float:
    """Return roughly how many standard steps a probe is worth."""
    adapter, support = ADAPTERS[probe.adapter], config.task.ways * probe.shots
    settings = adapter.settings(config.eval)
    images = settings.steps * (support if adapter.steps_on_whole_support else settings.batch_size)
    # Predicting embeds about twice the support set, at a third of a training pass's cost.
    return probe.episodes * (images + support * 2 / 3) / _IMAGES_PER_STEP


def table_probes(config: Config, models: Collection[str]) -> dict[str, tuple[str, Probe]]:
    """Name each series of episodes that the table needs, with the model that it runs on."""
    kinds = [META_TEST, MAIN_TASK, *config.eval_cases]
    return {
        _key(model, adapter, shots, kind): (
            model,
            Probe(kind, adapter, shots, config.eval.episodes),
        )
        for model, adapter, shots, kind in product(
            models, config.eval.adapters, config.eval_shots, kinds
        )
    }


def _key(model: str, adapter: str, shots: int, kind: str) -> str:
    # An adapter that ignores the weights is measured once for all models.
    return f"{model if ADAPTERS[adapter].uses_weights else 'any'}/{adapter}/{shots}/{kind}"


def measure_table(
    config: Config,
    evaluator: Evaluator,
    models: Mapping[str, Floats],
    progress: Progress,
    measured: Json,
    save: Callable[[Json], None],
) -> list[Json]:
    """Return the rows. Series already in `measured` are not run again; `save` gets new ones."""
    probes = table_probes(config, models)
    costs = {key: cost(config, probe) for key, (_, probe) in probes.items()}
    done = sum(costs[key] for key in probes if key in measured)
    with progress.task("Evaluate", sum(costs.values()), done) as advance:
        for key, (model, probe) in probes.items():
            if key not in measured:
                estimates = evaluator.measure(models[model], probe, advance, costs[key])
                measured = measured | {key: as_fields(estimates)}
                save(measured)
    rows = []
    for case, shots, model, adapter in product(
        config.eval_cases, config.eval_shots, models, config.eval.adapters
    ):
        row: Json = {"model": model, "adapter": adapter, "case": case, "shots": shots}
        for kind in (META_TEST, MAIN_TASK, case):
            row |= measured[_key(model, adapter, shots, kind)]
        rows.append(row)
    return rows
