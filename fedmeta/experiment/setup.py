"""An experiment made ready: its data loaded and split, and every open choice settled."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from fedmeta.arrays import Pixels
from fedmeta.attacks.contamination import contaminated
from fedmeta.attacks.targeted import split_trigger
from fedmeta.attacks.triggers import TRIGGERS, Trigger, is_picture, read_stamp, stamp
from fedmeta.config.schema import Config
from fedmeta.data.imageset import ImageSet
from fedmeta.data.split import Split
from fedmeta.evaluation.evaluator import Evaluator
from fedmeta.evaluation.trials import trains_alike
from fedmeta.experiment.budget import simulated_ledger, with_ledger
from fedmeta.experiment.data import load_data, split_of
from fedmeta.experiment.parts import OwnParts, model_of
from fedmeta.experiment.strategy import create_guard, sampled_root
from fedmeta.files import user_path
from fedmeta.learning.engines.base import Engine, automatic_engine, engines_for
from fedmeta.learning.models.base import Model
from fedmeta.messages import Task
from fedmeta.progress import Progress
from fedmeta.runtime.grids import node_of
from fedmeta.server.guard import Guard
from fedmeta.storage.prepared_cache import PreparedCache
from fedmeta.workers import Workers

_MOST_SHOWN = 5  # images of a class, in the report


@dataclass(frozen=True)
class Experiment:
    config: Config  # with no `auto`, so that a resumed run cannot choose differently
    images: ImageSet
    split: Split
    picture: Pixels | None  # the user's own trigger
    own: OwnParts
    model: Model

    @classmethod
    def prepare(cls, config: Config, progress: Progress, picture: Pixels | None = None) -> Self:
        """`picture` stands in for the trigger's file, which a stored run no longer needs."""
        config, own = OwnParts.find(config, progress)
        own.try_out(config)
        config, images = load_data(config, own.data, progress)
        measured = replace(config.eval, adapters=_adapters(config))
        config = replace(config, engine=_engine(config), eval=measured)
        config = with_ledger(config, simulated_ledger(config, images.sha256))
        split = split_of(config, images)
        model = model_of(config, own, split.classes)
        if picture is None and is_picture(config.attack.trigger):
            picture = read_stamp(user_path(config.attack.trigger), model.image_shape)
        experiment = cls(config, images, split, picture, own, model)
        experiment.guard()
        if config.attack.name == "dba":
            split_trigger(experiment.trigger, model.image_shape, config.attack.attackers)
        return experiment

    @property
    def task(self) -> Task:
        return Task(self.model, self.config.task.shots, self.config.seed, self.config.algorithm)

    def guard(self) -> Guard | None:
        """Return the server's defence, with nothing in its memory."""
        root = partial(sampled_root, self.config, self.split)
        return create_guard(self.config, self.own, self.model, root, self.config.seed)

    @cached_property
    def trigger(self) -> Trigger:
        return TRIGGERS[self.config.attack.trigger] if self.picture is None else stamp(self.picture)

    @cached_property
    def example_cap(self) -> int:
        """The partition is the experiment's own, so none of its counts is absurd."""
        largest = max(client.examples for client in self.split.clients)
        return self.config.aggregation.max_examples or largest

    def locate(self, client: int) -> tuple[int, int]:
        """Return a client's node and example count."""
        return node_of(client), self.split.clients[client].examples

    def federations(self) -> list["Experiment"]:
        """Divide `eval.cases` by the training that they need, with `attack.case`'s first."""
        config, groups = self.config, dict[bool, list[str]]()
        for case in config.eval_cases:
            groups.setdefault(trains_alike(case, config.attack.case), []).append(case)
        federations = []
        for own, cases in sorted(groups.items(), reverse=True):
            attack = config.attack if own else replace(config.attack, case=cases[0])
            part = replace(config, attack=attack, eval=replace(config.eval, cases=cases))
            split = self.split if own else split_of(part, self.images)
            federations.append(replace(self, config=part, split=split))
        return federations

    def evaluator(self, engine: Engine, workers: Workers, *, cache: bool = True) -> Evaluator:
        config, settings = self.config, self.config.eval
        seed = config.seed if settings.seed is None else settings.seed
        split = contaminated(self.split, self.trigger, settings.contaminated)
        shelf = PreparedCache(config.engine, engine.model, on_disk=cache and config.cache)
        return Evaluator(engine, workers, split, self.trigger, settings, seed, shelf)

    def drawings(self) -> dict[str, Pixels]:
        """Return the report's pictures, as (character, drawing, row, column)."""
        targets, reserved = self.split.targets, [*self.split.targets, *self.split.backdoor]
        shown = min(_MOST_SHOWN, *(len(each.heldout) for each in reserved))
        backdoor = [character.heldout[:shown] for character in self.split.backdoor]
        return {
            "target": np.stack([target.heldout[:shown] for target in targets]),
            "backdoor": np.stack(backdoor),
            "trigger": self.trigger(np.zeros_like(backdoor[0][:1]))[None],
            "triggered": np.stack([self.trigger(drawings) for drawings in backdoor]),
        }


def _engine(config: Config) -> str:
    if config.engine != "auto":
        return config.engine
    able = engines_for(config.model.name, config.algorithm.name)
    return able[0] if len(able) == 1 else automatic_engine(config.runtime)


def _adapters(config: Config) -> list[str]:
    """Choosing an algorithm or a defence is asking to see it measured."""
    implied = [each for each in (config.algorithm.adapter, config.adapter) if each != "finetune"]
    missing = [each for each in dict.fromkeys(implied) if each not in config.eval.adapters]
    return [*missing, *config.eval.adapters]
