"""A client's own use: sanitize a shared model, then classify new images by a few examples."""

import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import softmax

from fedmeta.adapters.guard import GuardedAdapter, Predictor
from fedmeta.adapters.prepared import Preparation, secret_seed
from fedmeta.adapters.sanitizer import Sanitizer
from fedmeta.adapters.untrained import ClassMeans
from fedmeta.core.arrays import Floats, Pixels
from fedmeta.core.errors import ConfigError, DataError, RunError
from fedmeta.core.files import user_path
from fedmeta.core.plugins import Plugin, PluginConfig, is_target
from fedmeta.core.progress import Progress
from fedmeta.core.randomness import stream
from fedmeta.core.result import Prediction
from fedmeta.data.augment import MIRRORED, ORIENTATIONS, oriented
from fedmeta.data.decoding import on_one_scale
from fedmeta.data.episodes import Examples, to_floats, to_pixels
from fedmeta.data.folders import blank_among, list_classes, list_images, read_groups, read_labelled
from fedmeta.data.forms import PHOTO_SIZE, Form
from fedmeta.data.moments import standardised
from fedmeta.learning.choice import create_engine, fastest_engine, most_threads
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


def _probabilities(
    predictors: Sequence[Predictor], images: Pixels, drawings: bool
) -> Iterator[list[float]]:
    """Yield each image's probabilities, by the mean scores of a predictor for each of `views`."""
    at_once = _at_most(_QUERIES_AT_ONCE, images.shape[1])
    for start in range(0, len(images), at_once):
        shown = views(to_floats(images[start : start + at_once]), drawings)
        scores = [each.scores(view) for each, view in zip(predictors, shown, strict=True)]
        yield from softmax(np.mean(scores, axis=0), axis=1).tolist()


def views(images: Floats, drawings: bool) -> list[Floats]:
    """Return the ways in which examples and new images are compared. Each view errs differently.

    Drawings of one character differ most in place and size, so most views leave those out.
    """
    shown = [images, oriented(images, MIRRORED)]
    if drawings:
        standard = standardised(images)
        shown += [oriented(standard, each) for each in range(ORIENTATIONS)]
    return shown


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
    preparation = Preparation(
        sanitizer, shared.weights, distinct, secret_seed(distinct), earlier=earlier
    )
    name = fastest_engine(model)
    scope = EVERY_RUN if cache and recipe.model is None else None
    engine = create_engine(name, model, threads=most_threads())
    kept = PreparedCache(name, model, scope)
    with keeping_threads():
        known = Examples.of_classes(support)
        if not np.isfinite(engine.embed(shared.weights, known.images, len(known.images))).all():
            raise RunError(f"Cannot use the checkpoint {file}: its features overflow.")
        student = shared.weights
        if sanitizer.prepares:
            is_new = kept.get(preparation.key) is None
            with progress.task("Sanitize" if is_new else "Sanitize (cached)", 0):
                student = preparation.run(engine, kept)
        start = sanitizer.start(model, student)
        if not np.isfinite(start.weights).all():
            raise RunError(f"Cannot use the checkpoint {file}: its copy is not finite.")
        rng = stream(preparation.seed, "adapt")
        predictors = [
            next(sanitizer.adapt(engine, start, Examples(view, known.labels), rng))
            for view in views(known.images, model.drawings)
        ]
        rows = zip(paths, _probabilities(predictors, queries, model.drawings), strict=True)
        return [Prediction(path, dict(zip(classes, row, strict=True))) for path, row in rows]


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
