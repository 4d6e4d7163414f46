"""What a user asks of `load_model`, `classify` and `export`, and reading the checkpoint by it."""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fedmeta.adapters.guard import GuardedAdapter
from fedmeta.adapters.sanitizer import Sanitizer
from fedmeta.adapters.untrained import ClassMeans
from fedmeta.core.arrays import Pixels
from fedmeta.core.errors import ConfigError, RunError
from fedmeta.core.files import user_path
from fedmeta.core.plugins import Plugin, PluginConfig, is_target
from fedmeta.core.progress import Progress, counted
from fedmeta.data.episodes import to_floats, to_pixels
from fedmeta.data.moments import standardised
from fedmeta.data.tensors import as_array, as_tensor
from fedmeta.models.base import Model
from fedmeta.models.module import HandedModel
from fedmeta.storage.checkpoints import Checkpoint, load_untrusted
from fedmeta.storage.initial import file_and_part, with_initial

if TYPE_CHECKING:
    from torch import nn

    from fedmeta.learning.network import Network

Location = str | PathLike[str]

MOST_STEPS = 100_000
PRETRAINED = "pretrained"

# The rate and the steps that suit a random start would undo what pretrained weights know.
_FROM_PRETRAINED = Sanitizer(steps=80, rate=0.0002)
_ON_A_BACKBONE = Sanitizer(steps=200)  # as in the preset `backbone`


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The code that reads a checkpoint and sanitizes it. See `fedmeta.classify`."""

    own: Location | None = None
    steps: int | None = None
    start: Location | None = None
    model: "str | nn.Module | None" = None
    model_args: Mapping[str, Any] | None = None
    adapter: str | None = None
    adapter_args: Mapping[str, Any] | None = None
    as_is: bool = False
    tolerate: int | None = None
    abstain: bool = False
    cache: bool = True

    def trim(self, shared: Checkpoint) -> int:
        """Return the hostile clients that the vote of this checkpoint's models is to withstand."""
        cohorts = len(np.atleast_2d(shared.weights))
        most = (cohorts - 1) // 2
        trim = min(most, 1) if self.tolerate is None else self.tolerate
        if type(trim) is not int or trim < 0:
            raise ConfigError(f"tolerate={trim!r} must be a whole number, 0 or more.")
        if (needed := max(trim, self.abstain)) > most:
            raise ConfigError(
                f"A certificate against {counted(needed, 'hostile client')} needs the models of "
                f"{2 * needed + 1} or more cohorts, and this checkpoint has {cohorts}. Train with "
                "federation.cohorts."
            )
        return trim

    @property
    def asks_to_sanitize(self) -> bool:
        given = self.steps, self.start, self.own, self.adapter, self.adapter_args or None
        return any(each is not None for each in given)

    def defence(self, model: Model) -> GuardedAdapter:
        if self.as_is:
            if self.asks_to_sanitize:
                raise ConfigError(
                    "A model that is used as it is takes no steps, start, adapter or own images."
                )
            return GuardedAdapter.of(ClassMeans())
        if plugin := _plugin("adapter", self.adapter, self.adapter_args):
            if self.steps is not None or self.start:
                raise ConfigError(
                    "steps and start are the sanitizer's, and your adapter takes its place."
                )
            return GuardedAdapter.of(plugin)
        return GuardedAdapter.of(sanitizer_with(self.steps, bool(self.start), model.has_backbone))

    def load(self, file: Path) -> tuple[Model, Checkpoint]:
        if self.model is None or isinstance(self.model, str):
            return load_untrusted(file, _plugin("model", self.model, self.model_args))
        _plugin("model", None, self.model_args)
        return load_untrusted(file, create=partial(HandedModel, module=self.model))

    def started(self, model: Model, file: Path, progress: Progress) -> Model:
        """Return the model of the checkpoint `file`, with the weights that `start` trusts."""
        if not self.start:
            return model
        refuse_a_start_for(model)
        trusted = replace(model, given=model.built_in)
        if self.start != PRETRAINED:
            if file_and_part(start := as_path(self.start))[0].resolve() == file.resolve():
                raise ConfigError("start is the checkpoint itself, so any backdoor would stay.")
            try:
                trusted = with_initial(trusted, start, progress)
            except ConfigError as error:
                raise ConfigError(str(error).replace("init=", "start=")) from error
        # A student with a pretrained start keeps the model's frozen tensors.
        if trusted.constants != model.constants:
            raise RunError(
                f"{file} has frozen tensors that start={self.start} does not vouch for. Give as "
                "start the file that its run had as init=."
            )
        if not trusted.is_pretrained:
            raise ConfigError(
                "start=pretrained needs a model whose code loads weights, and this one's does not. "
                "Give as start a file of weights that you trust."
            )
        return trusted


def load_model(checkpoint: Location, cohort: int, recipe: Recipe) -> "Network":
    """See `fedmeta.load_model`."""
    from fedmeta.learning.building import network_of

    model, shared = recipe.load(as_path(checkpoint))
    rows = np.atleast_2d(shared.weights)
    if cohort not in range(len(rows)):
        raise ConfigError(f"{checkpoint} has no cohort {cohort!r}. They are 0 to {len(rows) - 1}.")
    return network_of(model, rows[int(cohort)]).eval()


def sanitizer_with(steps: int | None, has_start: bool, has_backbone: bool) -> Sanitizer:
    if steps is not None and not (isinstance(steps, int) and 1 <= steps <= MOST_STEPS):
        raise ConfigError(f"steps={steps} must be a whole number from 1 to {MOST_STEPS:,}.")
    usual = _ON_A_BACKBONE if has_backbone else _FROM_PRETRAINED if has_start else Sanitizer()
    return replace(usual, steps=steps or usual.steps, start=PRETRAINED if has_start else "random")


def refuse_a_start_for(model: Model) -> None:
    if model.has_backbone:
        raise ConfigError("This model's student always starts from its backbone. Leave out start.")


def to_learn_from(classes: list[Pixels], drawings: bool) -> list[Pixels]:
    """Add each drawing centred and scaled, as most of `comparison_views` show it."""
    if not drawings:
        return classes
    centred = (to_pixels(as_array(standardised(as_tensor(to_floats(each))))) for each in classes)
    return list(map(np.concatenate, zip(classes, centred, strict=True)))


def as_path(location: Location) -> Path:
    return user_path(fspath(location))


def _plugin(kind: str, target: str | None, arguments: Mapping[str, Any] | None) -> Plugin | None:
    if arguments and not target:
        raise ConfigError(f"The {kind}'s arguments need its code, named as FILE.py:Name.")
    if target is not None and not (isinstance(target, str) and is_target(target)):
        raise ConfigError(f"The {kind} must be your own code, named as FILE.py:Name.")
    plugin = Plugin.find(kind, PluginConfig(target, dict(arguments or {})))
    return plugin and plugin.loaded_for(uuid.uuid4().hex)
