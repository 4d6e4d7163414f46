"""Making a stored run's experiment ready again."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedmeta.attacks.triggers.picture import PictureTrigger
from fedmeta.config.checks import check_adapters_arguments
from fedmeta.config.compose import amend, restore
from fedmeta.config.overrides import key_of, owner_of
from fedmeta.data.sets.base import DATA_SETS
from fedmeta.errors import DataError, RunError
from fedmeta.experiment.setup import Experiment
from fedmeta.learning.models.base import Model
from fedmeta.learning.models.module import ModuleModel
from fedmeta.progress import Progress
from fedmeta.storage.folder import Manifest, RunFolder


def simulation_in(folder: RunFolder, otherwise: str) -> Manifest:
    if (manifest := folder.manifest()).deployment:
        raise RunError(
            f"{folder.path} is a deployment's run, whose data the clients hold. {otherwise}"
        )
    return manifest


def reopen(
    folder: RunFolder,
    arguments: Sequence[str],
    progress: Progress,
    manifest: Manifest,
    *,
    measuring: bool = False,
) -> Experiment:
    """Load the data and code that `manifest` names, and the starting weights that `folder` has.

    For `measuring` anew, the adapters' code may have been edited.
    """
    config = replace(restore(manifest.config), out=None)
    if "runtime=local" in arguments and not config.runtime.local:
        config.workers = None  # it counted the cluster's
    root = config.data.root
    gone = root and not Path(root).exists() and "data.root" not in map(key_of, arguments)
    if gone:
        config.data.root = None  # the run has moved; look where a new run would
    if measuring:
        config.eval.sha256 = {}
    moved = f"This run's images were in {root}, which is gone. Name their place: data.root=FOLDER."
    if gone and any(DATA_SETS[config.data.name].problems(config.data)):
        raise DataError(moved)
    config = amend(config, arguments)
    owners = [owner.split(".") for owner in map(owner_of, arguments) if owner]
    check_adapters_arguments(config, [each[2] for each in owners if len(each) > 2])

    rows = manifest.trigger
    picture = np.array([list(bytes.fromhex(row)) for row in rows or []], np.uint8)
    trigger = PictureTrigger(picture) if rows else None
    try:
        experiment = Experiment.prepare(
            config, progress, trigger, folder.initial(), keeps_precision=not measuring
        )
    except DataError as error:
        if gone:
            raise DataError(f"{moved} No other copy can be used: {error}") from error
        raise
    if experiment.images.sha256 != manifest.dataset_sha256:
        raise DataError(
            f"This copy of {config.data.name} differs from the one that the run was started on. "
            "Name that copy with data.root=FOLDER."
        )
    if manifest.trigger_sha256 and manifest.trigger_sha256 != experiment.trigger_sha256:
        progress.warn(
            f"The trigger {config.attack.trigger} no longer does what it did when this run began, "
            "so success is not measured with the one that was planted."
        )
    warn_if_it_was_unfrozen(folder, experiment.model, progress)
    return experiment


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
