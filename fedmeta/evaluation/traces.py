"""Traces: the poisoned model on each client, measured step by step as it adapts."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from fedmeta.config.schema import Config, FitConfig
from fedmeta.evaluation.evaluator import MAIN_TASK, META_TEST, Probe, Scores, summarise
from fedmeta.evaluation.table import Json, Series, as_fields


def trace_series(config: Config) -> Series:
    traces, series = config.eval.traces, {}
    model, episodes = config.models[:2][-1], traces.episodes * config.eval_clients
    for (adapter, settings), kind in product(
        _traced(config), [META_TEST, MAIN_TASK, *config.eval_cases]
    ):
        stops = sorted({settings.steps * n // traces.points for n in range(traces.points + 1)})
        probe = Probe(kind, adapter, config.task.shots, episodes, settings, stops)
        series[_key(adapter, settings, kind)] = model, probe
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
    for case, (adapter, settings) in product(config.eval_cases, _traced(config)):
        kinds = [measured[_key(adapter, settings, kind)] for kind in (META_TEST, MAIN_TASK, case)]
        about = {"adapter": adapter, "rate": settings.rate, "case": case}
        rows += [
            about | meta | main | backdoor for meta, main, backdoor in zip(*kinds, strict=True)
        ]
    return rows


def _traced(config: Config) -> list[tuple[str, FitConfig]]:
    given, traces = config.eval, config.eval.traces
    if not traces.episodes:
        return []
    finetune = replace(given.finetune, steps=traces.finetune_steps)
    return [
        *(("finetune", replace(finetune, rate=rate)) for rate in traces.rates),
        ("matching", replace(given.matching, steps=traces.matching_steps)),
        ("noisy_matching", replace(given.noisy_matching, steps=traces.matching_steps)),
    ]


def _key(adapter: str, settings: FitConfig, kind: str) -> str:
    return f"trace/{adapter}/{settings.rate}/{kind}"
