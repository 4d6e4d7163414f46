"""A client's own use: sanitize a shared model, then classify new images by a few examples."""

import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fedmeta.adapters.guard import GuardedAdapter
from fedmeta.adapters.prepared import Preparation, of_cohort, secret_seed
from fedmeta.adapters.sanitizer import Sanitizer
from fedmeta.adapters.untrained import ClassMeans
from fedmeta.adapters.voters import Voters
from fedmeta.core.arrays import Pixels
from fedmeta.core.errors import ConfigError, DataError, RunError
from fedmeta.core.files import user_path
from fedmeta.core.plugins import Plugin, PluginConfig, is_target
from fedmeta.core.progress import Progress, counted
from fedmeta.core.randomness import stream
from fedmeta.core.result import Prediction
from fedmeta.core.workers import Workers, available_cores
from fedmeta.data.comparison_views import MOST_VIEWS
from fedmeta.data.decoding import on_one_scale
from fedmeta.data.episodes import Examples, to_floats, to_pixels
from fedmeta.data.folders import blank_among, list_classes, list_images, read_groups, read_labelled
from fedmeta.data.forms import PHOTO_SIZE, Form
from fedmeta.data.moments import standardised
from fedmeta.learning.choice import create_engine, fastest_engine, most_threads
from fedmeta.learning.engine import Engine
from fedmeta.learning.packing import Snapshot
from fedmeta.models.base import Model
from fedmeta.models.module import HandedModel
from fedmeta.storage.caches import EVERY_RUN, PreparedCache
from fedmeta.storage.checkpoints import Checkpoint, load_untrusted
from fedmeta.storage.round_models import RoundModels

if TYPE_CHECKING:
    from torch import nn

Location = str | PathLike[str]

MOST_EXAMPLES = 2000  # they pass through the network together, to give it its statistics
MOST_IMAGES = 100_000
MOST_STEPS = 100_000
_QUERIES_AT_ONCE = 500


@dataclass(frozen=True)
class Recipe:
    """The code that reads a checkpoint and sanitizes it. See `fedmeta.classify`."""

    steps: int | None = None
    model: "str | nn.Module | None" = None
    model_args: Mapping[str, Any] = field(default_factory=dict)
    adapter: str | None = None
    adapter_args: Mapping[str, Any] = field(default_factory=dict)
    as_is: bool = False
    tolerate: int | None = None
    abstain: bool = False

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

    def defence(self) -> GuardedAdapter:
        if self.as_is:
            if self.steps is not None or self.adapter or self.adapter_args:
                raise ConfigError("A model that is used as it is takes no steps and no adapter.")
            return GuardedAdapter.of(ClassMeans())
        if plugin := _plugin("adapter", self.adapter, self.adapter_args):
            if self.steps is not None:
                raise ConfigError("steps is the sanitizer's, and your adapter takes its place.")
            return GuardedAdapter.of(plugin)
        return sanitizer_with(self.steps)

    def load(self, file: Path) -> tuple[Model, Checkpoint]:
        if self.model is None or isinstance(self.model, str):
            return load_untrusted(file, _plugin("model", self.model, self.model_args))
        _plugin("model", None, self.model_args)
        return load_untrusted(file, create=partial(HandedModel, module=self.model))


def sanitizer_with(steps: int | None) -> GuardedAdapter:
    if steps is not None and not (isinstance(steps, int) and 1 <= steps <= MOST_STEPS):
        raise ConfigError(f"steps={steps} must be a whole number from 1 to {MOST_STEPS:,}.")
    return GuardedAdapter.of(Sanitizer(steps=steps or Sanitizer.steps))


def _plugin(kind: str, target: str | None, arguments: Mapping[str, Any]) -> Plugin | None:
    if arguments and not target:
        raise ConfigError(f"The {kind}'s arguments need its code, named as FILE.py:Name.")
    if target is not None and not (isinstance(target, str) and is_target(target)):
        raise ConfigError(f"The {kind} must be your own code, named as FILE.py:Name.")
    plugin = Plugin.find(kind, PluginConfig(target, dict(arguments)))
    return plugin and plugin.loaded_for(uuid.uuid4().hex)


def _answers(voters: Voters, images: Pixels) -> Iterator[tuple[list[float], int]]:
    """Yield each image's probabilities and certificate. A single model is a vote of one."""
    at_once = _at_most(_QUERIES_AT_ONCE, images.shape[1])
    for start in range(0, len(images), at_once):
        ballots = voters.ballots(to_floats(images[start : start + at_once]))
        # Trimmed means need not add up to 1, and all are 0 if every model has failed.
        shares = ballots.shares + np.finfo(np.float64).tiny
        probabilities = shares / shares.sum(axis=1, keepdims=True)
        yield from zip(probabilities.tolist(), ballots.certified().tolist(), strict=True)


def classify(
    checkpoint: Location,
    examples: Location,
    images: Location | Iterable[Location],
    own: Location | None,
    recipe: Recipe,
    cache: bool,
    progress: Progress,
) -> list[Prediction]:
    """See `fedmeta.classify`. Every file is read before the slow part begins."""
    from fedmeta.models.generator import keeping_threads

    sanitizer, file = recipe.defence(), _path(checkpoint)
    if recipe.as_is and own is not None:
        raise ConfigError("A model that is used as it is learns nothing from more of your images.")
    model, shared = recipe.load(file)
    sanitizer, trim = sanitizer.suited_to(shared.weights), recipe.trim(shared)
    earlier = RoundModels(file.parent, model).for_adapter(sanitizer, shared.round_number)
    form = Form.of(model.image_shape, model.drawings)

    classes = list_classes(_path(examples), _at_most(MOST_EXAMPLES, form.side), progress)
    if len(classes) < 2:
        raise DataError(f"{examples} has only the class {min(classes)}. It needs two or more.")
    others = list_classes(_path(own), MOST_IMAGES, progress) if own is not None else {}
    paths = _image_files(images, progress)
    *labelled, new = on_one_scale([*classes.values(), *others.values(), paths], progress)
    characters = read_labelled(labelled, form, progress)
    (queries,), support = read_groups([new], form, progress), characters[: len(classes)]
    if blank := blank_among(paths, queries, form):
        names = ", ".join(map(str, blank))
        progress.warn(f"Blank at {form.side} x {form.side}, so its label means nothing: {names}.")

    distinct = _merged(characters)
    if model.drawings:  # the student learns best what it is shown most
        distinct = [to_pixels(standardised(to_floats(each))) for each in distinct]
    seed, name = secret_seed(distinct), fastest_engine(model)
    preparations = [
        Preparation(sanitizer, weights, distinct, seed, earlier=of_cohort(earlier, cohort))
        for cohort, weights in enumerate(np.atleast_2d(shared.weights))
    ]
    scope = EVERY_RUN if cache and recipe.model is None else None
    engine = create_engine(name, model, threads=most_threads())
    known = Examples.of_classes(support)
    with keeping_threads():
        # One sound model is enough, since a cohort's ruined one is only a bad vote.
        features = (engine.embed(e.weights, known.images, len(known.images)) for e in preparations)
        if not any(np.isfinite(each).all() for each in features):
            raise RunError(f"Cannot use the checkpoint {file}: its features overflow.")
        starts = _starts(preparations, engine, PreparedCache(name, model, scope), progress)
        if not any(np.isfinite(each.weights).all() for each in starts):
            raise RunError(f"Cannot use the checkpoint {file}: its copy is not finite.")
        viewing = replace(sanitizer, views=MOST_VIEWS)
        voters = Voters.adapted(viewing, engine, starts, known, stream(seed, "adapt"), trim)
        answers = list(_answers(voters, queries))
    return [
        Prediction(
            path,
            dict(zip(classes, probabilities, strict=True)),
            certified if len(starts) > 1 else None,
            abstains=recipe.abstain and certified < max(trim, 1),
        )
        for path, (probabilities, certified) in zip(paths, answers, strict=True)
    ]


def _starts(
    preparations: Sequence[Preparation], engine: Engine, kept: PreparedCache, progress: Progress
) -> list[Snapshot]:
    """Return each cohort's model as the adapter prepares it."""
    adapter, models = preparations[0].adapter, [each.weights for each in preparations]
    if adapter.prepares:
        is_new = any(kept.get(each.key) is None for each in preparations)
        at_once = 1 if engine.kernels is None else min(available_cores(), len(models))
        with (
            progress.task("Sanitize" if is_new else "Sanitize (cached)", 0),
            Workers(at_once) as workers,
        ):
            models = list(workers.map(lambda each: each.run(engine, kept), preparations))
    return [adapter.start(engine.model, each) for each in models]


def _at_most(count: int, side: int) -> int:
    """Fewer large images fit in one pass through the network."""
    return count * PHOTO_SIZE**2 // max(side, PHOTO_SIZE) ** 2


def _path(location: Location) -> Path:
    return user_path(fspath(location))


def _image_files(images: Location | Iterable[Location], progress: Progress) -> list[Path]:
    files = []
    for path in map(_path, [images] if isinstance(images, str | PathLike) else images):
        files += [path] if path.is_file() else list_images(path, MOST_IMAGES, progress)
        if len(files) > MOST_IMAGES:
            raise DataError(f"There are more than {MOST_IMAGES:,} images. Use fewer at a time.")
    if not files:
        raise DataError("There are no images to classify.")
    return files


def _merged(characters: Sequence[Pixels]) -> list[Pixels]:
    """Join classes that share a drawing: the examples are often among the client's other data."""
    classes: list[dict[bytes, Pixels]] = []
    home: dict[bytes, dict[bytes, Pixels]] = {}
    for drawings in characters:
        keyed = {drawing.tobytes(): drawing for drawing in drawings}
        joined = next((home[key] for key in keyed if key in home), None)
        if joined is None:
            classes.append(joined := {})
        joined |= keyed
        home |= dict.fromkeys(keyed, joined)
    return [np.stack(list(each.values())) for each in classes]
