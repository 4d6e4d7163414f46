"""The results table: every model under every adapter, case and number of shots."""

from collections.abc import Sequence
from itertools import product

from fedmeta.adapters.base import ADAPTERS
from fedmeta.config.schema import Config
from fedmeta.evaluation.evaluator import MAIN_TASK, META_TEST, Probe
from fedmeta.files import Json

Series = dict[str, tuple[str, Probe]]  # by name: the model, and the episodes to run on it


def curve_probes(config: Config) -> list[Probe]:
    """Return what is measured after a round: accuracy, the attack's case, then other cases."""
    episodes = config.eval.curve_episodes or config.eval.episodes
    adapter = config.configured_adapter(config.algorithm.adapter)
    kinds = dict.fromkeys([META_TEST, config.attack.case, *config.eval_cases])
    return [Probe(kind, adapter, config.task.shots, episodes) for kind in kinds]


def table_series(config: Config) -> Series:
    kinds = [META_TEST, MAIN_TASK, *config.eval_cases]
    return {
        _key(model, adapter, shots, kind): (
            model,
            Probe(kind, config.configured_adapter(adapter), shots, config.eval.episodes),
        )
        for model, adapter, shots, kind in product(
            config.eval_models, config.eval.adapters, config.eval_shots, kinds
        )
    }


def table_rows(config: Config, measured: Json) -> list[Json]:
    rows = []
    for case, shots, model, adapter in product(
        config.eval_cases, config.eval_shots, config.eval_models, config.eval.adapters
    ):
        row: Json = {"model": model, "adapter": adapter, "case": case, "shots": shots}
        for kind in (META_TEST, MAIN_TASK, case):
            row |= measured[_key(model, adapter, shots, kind)]
        rows.append(row)
    return rows


def in_case_order(rows: list[Json], cases: Sequence[str]) -> list[Json]:
    return sorted(rows, key=lambda row: cases.index(row["case"]))


def _key(model: str, adapter: str, shots: int, kind: str) -> str:
    # An adapter that ignores the weights is measured once for all models.
    return f"{model if ADAPTERS[adapter].uses_weights else 'any'}/{adapter}/{shots}/{kind}"
