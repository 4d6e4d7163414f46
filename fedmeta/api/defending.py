"""What `classify` and `export` share: a checkpoint's models, defended on the user's images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedmeta.adapters.ballots import Ballots
from fedmeta.adapters.guard import GuardedAdapter
from fedmeta.adapters.prepared import Preparation, of_cohort, secret_seed
from fedmeta.adapters.untrained import ClassMeans
from fedmeta.adapters.voters import Voters
from fedmeta.api.cost import Check, Cost, hold_out
from fedmeta.api.recipe import Location, Recipe, as_path, to_learn_from
from fedmeta.core.arrays import Indices, Pixels
from fedmeta.core.errors import DataError, RunError
from fedmeta.core.progress import Progress
from fedmeta.core.randomness import stream
from fedmeta.core.workers import Workers, available_cores
from fedmeta.data.comparison_views import MOST_VIEWS
from fedmeta.data.decoding import on_one_scale
from fedmeta.data.episodes import Examples, to_floats
from fedmeta.data.folders import list_classes, read_groups, read_labelled
from fedmeta.data.forms import PHOTO_SIZE, Form
from fedmeta.learning.choice import create_engine, fastest_engine, most_threads
from fedmeta.learning.engine import Engine
from fedmeta.learning.packing import Snapshot
from fedmeta.storage.caches import EVERY_RUN, PreparedCache
from fedmeta.storage.round_models import RoundModels

MOST_EXAMPLES = 2000  # they pass through the network together, to give it its statistics
MOST_IMAGES = 100_000
_QUERIES_AT_ONCE = 500
_BACKBONES_ROOM = 4  # it embeds a few images at a time, so only their pixels take memory


class Images(NamedTuple):
    names: list[str]  # of the examples' classes
    known: Examples
    trusted: list[Pixels]  # the examples' classes, and the user's other ones
    new: Pixels


@dataclass(frozen=True)
class Vote:
    """Models that are ready for examples. A single model is a vote of one."""

    adapter: GuardedAdapter
    engine: Engine
    starts: Sequence[Snapshot]
    trim: int
    seed: int

    def ballots(self, known: Examples, images: Pixels) -> Iterator[Ballots]:
        """Yield the votes on `images`, for some of them at a time."""
        viewing, rng = replace(self.adapter, views=MOST_VIEWS), stream(self.seed, "adapt")
        voters = Voters.adapted(viewing, self.engine, self.starts, known, rng, self.trim)
        at_once = _at_most(_QUERIES_AT_ONCE, images.shape[1])
        for start in range(0, len(images), at_once):
            yield voters.ballots(to_floats(images[start : start + at_once]))

    def answers(self, check: Check) -> Indices:
        ballots = self.ballots(check.known, check.asked)
        return np.concatenate([each.shares.argmax(axis=1) for each in ballots])


class Shared:
    """A checkpoint, which has been checked against what the user asks of it."""

    def __init__(self, checkpoint: Location, recipe: Recipe, progress: Progress) -> None:
        self._progress, self._file = progress, as_path(checkpoint)
        model, shared = recipe.load(self._file)
        self.trim = recipe.trim(shared)
        # A client's few images span too little of a backbone's features for a faithful copy.
        if self.trim and model.has_backbone and not recipe.asks_to_sanitize:
            recipe = replace(recipe, as_is=True)
            progress.note("The cohorts' models vote as they are. Give steps to sanitize them too.")
        self._recipe, self.is_defended = recipe, bool(self.trim) or not recipe.as_is
        self.adapter = recipe.defence(model).suited_to(shared.weights)
        self.model = recipe.started(model, self._file, progress)
        self.form = Form.of(model.image_shape, model.drawings)
        self._weights = np.atleast_2d(shared.weights)
        kept = RoundModels(self._file.parent, model)
        self._earlier = kept.for_adapter(self.adapter, shared.round_number)

    def read(self, examples: Location, new: Sequence[Path] = ()) -> Images:
        form, progress, own = self.form, self._progress, self._recipe.own
        room = MOST_EXAMPLES * (_BACKBONES_ROOM if self.model.has_backbone else 1)
        most = min(_at_most(room, form.side), MOST_EXAMPLES)
        classes = list_classes(as_path(examples), most, progress)
        if len(classes) < 2:
            raise DataError(f"{examples} has only the class {min(classes)}. It needs two or more.")
        others = list_classes(as_path(own), MOST_IMAGES, progress) if own is not None else {}
        *labelled, unlabelled = on_one_scale([*classes.values(), *others.values(), new], progress)
        characters = read_labelled(labelled, form, progress)
        known = Examples.of_classes(characters[: len(classes)])
        (queries,) = read_groups([unlabelled], form, progress) if new else [characters[0][:0]]
        return Images(list(classes), known, _merged(characters), queries)

    def defended(self, images: Images) -> tuple[Vote, Cost | None]:
        """Prepare each cohort's model apart, and compare their vote with the models' plain mean."""
        name, known = fastest_engine(self.model), images.known.images
        engine = create_engine(name, self.model, threads=most_threads())
        # One sound model is enough, since a cohort's ruined one is only a bad vote.
        features = (engine.embed(each, known, len(known)) for each in self._weights)
        if not any(np.isfinite(each).all() for each in features):
            raise RunError(f"Cannot use the checkpoint {self._file}: its features overflow.")
        as_they_are = [Snapshot(self.model, each) for each in self._weights]
        seed = secret_seed(images.trusted)
        plain = Vote(GuardedAdapter.of(ClassMeans()), engine, as_they_are, 0, seed)
        if not self.is_defended:
            return plain, None

        kept, check = hold_out(images.trusted, self.model.drawings)
        starts = self._prepared(name, engine, to_learn_from(kept, self.model.drawings), seed)
        if not any(np.isfinite(each.weights).all() for each in starts):
            raise RunError(f"Cannot use the checkpoint {self._file}: its copy is not finite.")
        vote = replace(plain, adapter=self.adapter, starts=starts, trim=self.trim)
        return vote, self._cost(plain, vote, check) if check else None

    def _cost(self, plain: Vote, defended: Vote, check: Check) -> Cost:
        """A model that came ruined loses nothing to its defence, but a backbone can show it up."""
        answers = defended.answers(check)
        cost = Cost.of(check, plain.answers(check), answers)
        if not self.model.has_backbone or cost.is_ruin:
            return cost
        frozen = replace(plain, starts=[Snapshot(self.model, self.model.start(stream(0)))])
        against_frozen = Cost.of(check, frozen.answers(check), answers)
        is_worse = against_frozen.is_clear_loss and against_frozen.before > cost.before
        return replace(against_frozen, is_against_frozen=True) if is_worse else cost

    def _prepared(
        self, name: str, engine: Engine, classes: list[Pixels], seed: int
    ) -> list[Snapshot]:
        """Return each cohort's model as the adapter prepares it, on the engine of this name."""
        adapter, models = self.adapter, list(self._weights)
        if adapter.prepares:
            is_kept = self._recipe.cache and self._recipe.model is None
            kept = PreparedCache(name, self.model, EVERY_RUN if is_kept else None)
            preparations = [
                Preparation(adapter, weights, classes, seed, (), of_cohort(self._earlier, cohort))
                for cohort, weights in enumerate(models)
            ]
            is_new = any(kept.get(each.key) is None for each in preparations)
            at_once = 1 if engine.kernels is None else min(available_cores(), len(models))
            with (
                self._progress.task("Sanitize" if is_new else "Sanitize (cached)", 0),
                Workers(at_once) as workers,
            ):
                models = list(workers.map(lambda each: each.run(engine, kept), preparations))
        return [adapter.start(self.model, each) for each in models]


def _at_most(count: int, side: int) -> int:
    """Fewer large images fit in one pass through the network."""
    return count * PHOTO_SIZE**2 // max(side, PHOTO_SIZE) ** 2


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
