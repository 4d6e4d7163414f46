"""What a client does with the final model: keep it, sanitize it, and measure both."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import numpy as np

from fedmeta.adapters.finetune import Finetune
from fedmeta.adapters.guard import GuardedAdapter
from fedmeta.adapters.prepared import secret_seed
from fedmeta.core.arrays import Floats
from fedmeta.core.errors import RunError
from fedmeta.core.files import Json, claim_folder, numbered, write_atomically
from fedmeta.core.progress import Progress
from fedmeta.core.workers import Workers, available_cores
from fedmeta.deployment.holdings import Holdings
from fedmeta.deployment.kits import ClientKit
from fedmeta.evaluation.evaluator import Evaluator, Probe
from fedmeta.evaluation.intervals import as_fields
from fedmeta.evaluation.settings import BOUND, CERTIFIED, MAIN_CERTIFIED, EvalSettings
from fedmeta.evaluation.trials import MAIN_TASK
from fedmeta.learning.choice import engine_for_client, tasks_at_once
from fedmeta.learning.packing import Snapshot
from fedmeta.models.base import Model
from fedmeta.storage.checkpoints import Checkpoint, save_checkpoint
from fedmeta.storage.round_models import RoundModels, rounds_before

FORMAT = 1

_DATED = re.compile(r"\d{4}-\d\d-\d\d_")  # as a run's own name is, unless it was given one


def defence_of(kit: ClientKit) -> GuardedAdapter:
    """Return the adapter that the kit names, or else the sanitizer."""
    return GuardedAdapter.of(kit.plugin("adapter") or kit.settings.sanitize)


def keep_and_evaluate(
    kit: ClientKit,
    holdings: Holdings,
    model: Model,
    shared: Checkpoint,
    find_earlier: Callable[[], Mapping[int, Floats]],
    progress: Progress,
    run: str = "",
) -> Json:
    """Write a new folder under the kit's `models`, and return its `evaluation.json`.

    `find_earlier` gives the models that the kit's adapter asks for, by rounds back. It is called
    once the shared model is saved, so that its refusal does not lose that.
    """
    model = replace(model, drawings=kit.settings.data.drawings)
    now = f"{datetime.now():%Y-%m-%d_%H-%M-%S}"
    name = run if _DATED.match(run) else f"{now}_{run}".rstrip("_")
    folder = claim_folder(numbered(kit.folder / "models" / name))
    save_checkpoint(folder / "global.safetensors", model, shared)
    progress.note(f"The model of round {shared.round_number} is in {folder}. Sanitizing it.")

    settings, weights = kit.settings.evaluation, shared.weights
    defence = defence_of(kit).suited_to(weights)
    defence.check(model)
    earlier = find_earlier()
    for back, number in rounds_before(shared.round_number, earlier).items():
        RoundModels(folder, model).save(Checkpoint(earlier[back], number))
    record: Json = {"format": FORMAT, "weights_sha256": model.sha256(weights)}
    record |= {"ways": model.ways, "shots": settings.shots, "episodes": settings.episodes}
    record["adapter"] = defence.label
    cohorts = len(np.atleast_2d(weights))
    tolerate = min(settings.tolerate, (cohorts - 1) // 2)
    if defence.votes:
        record |= {"cohorts": cohorts, "tolerate": tolerate}
        if tolerate < settings.tolerate:
            progress.warn(f"A vote of {cohorts} cohorts tolerates only {tolerate} hostile clients.")
    computing, engine = engine_for_client(
        model, gpu=kit.settings.gpu, precision=kit.settings.precision, progress=progress
    )
    cores = kit.settings.workers or available_cores()
    with Workers(tasks_at_once(computing, cores, engine.threads)) as workers:
        evaluator = Evaluator(
            engine,
            workers,
            holdings.split,
            holdings.trigger,
            EvalSettings(tolerate=tolerate),
            secret_seed(holdings.data.training),
            cohort=kit.settings.index % cohorts,
        )
        probe = Probe(MAIN_TASK, defence, settings.shots, settings.episodes, earlier=earlier)
        prepared = evaluator.prepare(evaluator.preparations(weights, probe))
        students = [defence.start(model, each) for each in prepared or np.atleast_2d(weights)]
        _save_students(folder / "sanitized.safetensors", students, shared.round_number)
        if holdings.data.rotations * len(holdings.data.classes) < model.ways:
            progress.warn("Too few classes have held-out images for the model to be measured.")
        else:
            record |= _measured(evaluator, weights, probe, progress)
    write_atomically(folder / "evaluation.json", json.dumps(record, indent=2) + "\n")
    return record


def _save_students(path: Path, students: Sequence[Snapshot], round_number: int) -> None:
    """A cohort's ruined model is stored as zeros, which vote for every class alike."""
    if not (sound := [each for each in students if np.isfinite(each.weights).all()]):
        raise RunError("The model cannot be sanitized: its features overflow.")
    first = sound[0]
    if any(each.model != first.model for each in sound):
        raise RunError(
            "The kit's adapter gives the cohorts' models different frozen tensors or buffers, "
            "and one checkpoint cannot hold those."
        )
    zeros = np.zeros_like(first.weights)
    rows = [each.weights if np.isfinite(each.weights).all() else zeros for each in students]
    save_checkpoint(
        path, first.model, Checkpoint(np.stack(rows) if rows[1:] else rows[0], round_number)
    )


def _measured(evaluator: Evaluator, weights: Floats, probe: Probe, progress: Progress) -> Json:
    """Compare the probe's defence with fine-tuning, on the client's held-out images."""
    record: Json = {}
    measures = {"accuracy": (MAIN_TASK, "main_accuracy", MAIN_CERTIFIED)}
    if evaluator.split.targets:
        measures["backdoor_success"] = "b", "backdoor_heldout", BOUND
    for name, (kind, measure, guarantee) in measures.items():
        defended = evaluator.measure(weights, replace(probe, kind=kind))
        tuning = replace(probe, kind=kind, adapter=GuardedAdapter.of(Finetune()))
        tuned = evaluator.measure(weights, tuning)[measure]
        record |= as_fields({name: tuned, f"sanitized_{name}": defended[measure]})
        said = f"{tuned.mean:.1%} after fine-tuning, {defended[measure].mean:.1%} after sanitizing"
        if guarantee in defended:
            key, words = (BOUND, "at most") if guarantee == BOUND else (CERTIFIED, "certified:")
            record |= as_fields({key: defended[guarantee]})
            said += f" and voting ({words} {defended[guarantee].mean:.1%})"
        progress.note(f"{name.replace('_', ' ').capitalize()}: {said}.")
    return record
