"""Traces: the poisoned model on each client, measured step by step as it adapts."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from fedmeta.adapters.finetune import Finetune
from fedmeta.adapters.metric import Matching
from fedmeta.adapters.noisy import NoisyMatching
from fedmeta.adapters.tuning import Tuning
from fedmeta.config.schema import Config
from fedmeta.evaluation.evaluator import MAIN_TASK, META_TEST, Probe, Scores, summarise
from fedmeta.evaluation.intervals import as_fields
from fedmeta.experiment.table import Series
from fedmeta.files import Json


def trace_series(config: Config) -> Series:
    traces, series = config.eval.traces, {}
    model, episodes = config.models[:2][-1], traces.episodes * config.eval_clients
    for adapter, kind in product(_traced(config), [META_TEST, MAIN_TASK, *config.eval_cases]):
        stops = sorted({adapter.steps * n // traces.points for n in range(traces.points + 1)})
        probe = Probe(kind, adapter, config.task.shots, episodes, stops)
        series[_key(adapter, kind)] = model, probe
    return series


def trace_points(probe: Probe, scores: list[list[Scores]], clients: Sequence[int]) -> list[Json]:
    """Summarise each stop over all clients (`client` is None), and over each client's episodes."""
    groups = {None: scores} | {each: scores[n :: len(clients)] for n, each in enumerate(clients)}
    return [
        {"client": client, "step": step} | as_fields(summarise([stops[n] for stops in episodes]))
        for client, episodes in groups.items()
        for n, step in enumerate(probe.stops)
    ]


def trace_rows(config: Config, measured: Json) -> list[Json]:
    rows = []
    for case, adapter in product(config.eval_cases, _traced(config)):
        kinds = [measured[_key(adapter, kind)] for kind in (META_TEST, MAIN_TASK, case)]
        about = {"adapter": adapter.name, "rate": adapter.rate, "case": case}
        rows += [
            about | meta | main | backdoor for meta, main, backdoor in zip(*kinds, strict=True)
        ]
    return rows


def _traced(config: Config) -> list[Tuning]:
    """Return the adapters of the thesis's figures, with the traces' steps and rates."""
    given, traces = config.eval, config.eval.traces
    if not traces.episodes:
        return []
    finetune = replace(Finetune.configured(given), steps=traces.finetune_steps)
    return [
        *(replace(finetune, rate=rate) for rate in traces.rates),
        replace(Matching.configured(given), steps=traces.matching_steps),
        replace(NoisyMatching.configured(given), steps=traces.matching_steps),
    ]


def _key(adapter: Tuning, kind: str) -> str:
    return f"trace/{adapter.name}/{adapter.rate}/{kind}"
