"""What a client does with the final model: keep it, sanitize it, and measure both."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import datetime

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
from fedmeta.evaluation.settings import EvalSettings
from fedmeta.evaluation.trials import MAIN_TASK
from fedmeta.learning.choice import engine_for_client, tasks_at_once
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

    settings, weights, defence = kit.settings.evaluation, shared.weights, defence_of(kit)
    defence.check(model)
    earlier = find_earlier()
    for back, number in rounds_before(shared.round_number, earlier).items():
        RoundModels(folder, model).save(Checkpoint(earlier[back], number))
    measures = {"accuracy": (MAIN_TASK, "main_accuracy")}
    if holdings.split.targets:
        measures["backdoor_success"] = "b", "backdoor_heldout"
    if holdings.data.rotations * len(holdings.data.classes) < model.ways:
        measures = {}
        progress.warn("Too few classes have held-out images for the model to be measured.")
    record: Json = {"format": FORMAT, "weights_sha256": model.sha256(weights)}
    record |= {"ways": model.ways, "shots": settings.shots, "episodes": settings.episodes}
    record["adapter"] = defence.label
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
            EvalSettings(),
            secret_seed(holdings.data.training),
        )
        probe = Probe(MAIN_TASK, defence, settings.shots, settings.episodes, earlier=earlier)
        (prepared,) = evaluator.prepare(evaluator.preparations(weights, probe)) or [weights]
        student, sanitized, _ = defence.start(model, prepared)
        if not np.isfinite(sanitized).all():
            raise RunError("The model cannot be sanitized: its features overflow.")
        kept = replace(shared, weights=sanitized)
        save_checkpoint(folder / "sanitized.safetensors", student, kept)
        adapters = {"": GuardedAdapter.of(Finetune()), "sanitized_": defence}
        for name, (kind, measure) in measures.items():
            estimates = {
                prefix + name: evaluator.measure(
                    weights, replace(probe, kind=kind, adapter=adapter)
                )[measure]
                for prefix, adapter in adapters.items()
            }
            record |= as_fields(estimates)
            tuned, clean = (f"{estimate.mean:.1%}" for estimate in estimates.values())
            title = name.replace("_", " ").capitalize()
            progress.note(f"{title}: {tuned} after fine-tuning, {clean} after sanitizing.")
    write_atomically(folder / "evaluation.json", json.dumps(record, indent=2) + "\n")
    return record
