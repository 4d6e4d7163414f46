"""Making a stored run's experiment ready again."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from fedmeta.adapters.base import ADAPTERS
from fedmeta.adapters.sanitizer import Sanitizer
from fedmeta.attacks.triggers.picture import PictureTrigger
from fedmeta.config.checks import check_adapters_arguments
from fedmeta.config.compose import restore
from fedmeta.config.overrides import key_of, owner_of
from fedmeta.config.removed import removed_choices
from fedmeta.config.schema import Config
from fedmeta.core.errors import ConfigError, DataError, RunError
from fedmeta.core.progress import Progress
from fedmeta.data.sets.base import DATA_SETS
from fedmeta.evaluation.trials import trains_alike
from fedmeta.experiment.consent import consented
from fedmeta.experiment.setup import Experiment
from fedmeta.experiment.stored_data import stored_data
from fedmeta.models.base import Model
from fedmeta.models.module import ModuleModel
from fedmeta.models.tensors import Tensors
from fedmeta.storage.folder import RunFolder
from fedmeta.storage.manifest import Manifest
from fedmeta.storage.versions import changes, installed_versions


def simulation_in(folder: RunFolder, otherwise: str) -> Manifest:
    if (manifest := folder.manifest()).deployment:
        raise RunError(
            f"{folder.path} is a deployment's run, whose data the clients hold. {otherwise}"
        )
    return manifest


def require_resumable(folder: RunFolder, config: Config) -> None:
    """Refuse to go on with a run whose settings would no longer describe what it computes."""
    components = [f"{each.key}={each.name}" for each in removed_choices(config)]
    # Whether the data is still the same is checked when it is read.
    settings = [f"{k}={value}" for k, value in config.removed.items() if not k.startswith("data.")]
    if removed := components or settings:
        evaluate = "`fedmeta evaluate` can measure its models with today's adapters. "
        raise RunError(
            f"{folder.path} cannot be resumed, because fedmeta no longer has {', '.join(removed)}. "
            f"{evaluate if folder.finished else ''}{folder.init_hint()}"
        )


def _for_todays_adapters(config: Config, progress: Progress) -> Config:
    """Drop the removed settings of adapters, which do not apply to what is computed now."""
    if dropped := [key for key in config.removed if key.startswith("eval.")]:
        progress.warn(
            f"This run had {' and '.join(dropped)}, which fedmeta no longer has. Its own rows of "
            "`sanitize` are of another recipe than the one that is computed now."
        )
    return replace(config, removed={k: v for k, v in config.removed.items() if k not in dropped})


def _require_present_adapters(config: Config) -> None:
    if removed := [name for name in config.eval.adapters if name in ADAPTERS.removed]:
        others = [name for name in config.eval.adapters if name not in removed]
        raise ConfigError(
            f"fedmeta no longer has {' or '.join(removed)}, though stored rows of it still open. "
            "Name the adapters to measure now, as in "
            f"'eval.adapters=[{','.join(dict.fromkeys([*others, Sanitizer.name]))}]'."
        )


def _require_trained_cases(folder: RunFolder, config: Config) -> None:
    others = [case for case in config.eval_cases if not trains_alike(case, config.attack.case)]
    if others and not folder.second_federation().path.exists():
        raise ConfigError(
            f"Case {others[0]} cannot be measured on this run: benign clients train on the "
            "backdoor characters in cases b and c, and never in case a. Start a run with that "
            "case in eval.cases."
        )


def reopen(
    folder: RunFolder,
    arguments: Sequence[str],
    progress: Progress,
    trained: RunFolder | None = None,
    *,
    measuring: bool = False,
) -> Experiment:
    """Load the data and code that a folder names, and the weights that its run started from.

    Args:
        trained: The run that has the models, if `folder` is an evaluation of it.
        measuring: Whether the models are measured anew, so that the adapters may be others.
    """
    manifest, trained = folder.manifest(), trained or folder
    config = consented(folder, arguments, progress, measuring=measuring)
    typed, was_local = set(map(key_of, arguments)), restore(manifest.config).runtime.local
    warn_of_other_versions(manifest, progress)
    if "out" not in typed:
        config.out = None
    if config.runtime.local and not was_local and "workers" not in typed:
        config.workers = None  # it counted the cluster's
    root = config.data.root
    gone = root and not Path(root).exists() and "data.root" not in typed
    if gone:
        config.data.root = None  # the run has moved; look where a new run would
    if changes(manifest.versions, installed_versions()) and not folder.finished:
        config.cache = False  # what this version has cached was trained on a split of its own
    if measuring:
        _require_present_adapters(config)
        _require_trained_cases(trained, config)
        config.eval.sha256 = {}
    config = _for_todays_adapters(config, progress)
    moved = f"This run's images were in {root}, which is gone. Name their place: data.root=FOLDER."
    if gone and any(DATA_SETS[config.data.name].problems(config.data)):
        raise DataError(moved)
    owners = [owner.split(".") for owner in map(owner_of, arguments) if owner]
    check_adapters_arguments(config, [each[2] for each in owners if len(each) > 2])

    rows = manifest.trigger
    picture = np.array([list(bytes.fromhex(row)) for row in rows or []], np.uint8)
    trigger = PictureTrigger(picture) if rows else None
    try:
        experiment = Experiment.prepare(
            config,
            progress,
            trigger,
            initial_of(trained, progress),
            load=partial(stored_data, trained),
            keeps_precision=not measuring,
        )
    except DataError as error:
        if gone:
            raise DataError(f"{moved} No other copy can be used: {error}") from error
        raise
    if manifest.trigger_sha256 and manifest.trigger_sha256 != experiment.trigger_sha256:
        changed = f"The trigger {config.attack.trigger} no longer does what it did in this run"
        if "attack.trigger" not in typed:
            raise RunError(
                f"{changed}, so its success would not be the planted backdoor's. Restore it, or "
                "name it again with attack.trigger= to use it as it is now."
            )
        progress.warn(f"{changed}, so success is not measured with the one that was planted.")
    warn_if_it_was_unfrozen(trained, experiment.model, progress)
    return experiment


def initial_of(folder: RunFolder, progress: Progress) -> Tensors | None:
    """Return the tensors that a run started from. None: they must be made as they were at first."""
    try:
        return folder.initial()
    except RunError as error:
        progress.warn(f"{error} The starting weights are read again from where they came.")
        return None


def warn_of_other_versions(manifest: Manifest, progress: Progress) -> None:
    if changed := changes(manifest.versions, installed_versions()):
        progress.warn(
            f"The software has changed since this run began: {changed}. What is computed now may "
            "differ from what the earlier version gave, so a table has only rows measured now."
        )


def warn_if_it_was_unfrozen(folder: RunFolder, model: Model, progress: Progress) -> None:
    if (
        isinstance(model, ModuleModel)
        and model.template.frozen_norms
        and folder.stored_format() < 4
    ):
        progress.warn(
            "An earlier fedmeta trained this run with the model's batch normalisation unfrozen. "
            "It is now frozen, as its code asks, so the figures will differ. Start a new run."
        )
