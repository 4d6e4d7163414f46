"""An experiment made ready: its data loaded and split, and every open choice settled."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fedmeta.arrays import Pixels
from fedmeta.attacks.triggers import TRIGGERS, Trigger
from fedmeta.config.schema import Config
from fedmeta.data.sources import RESERVED, load_images
from fedmeta.data.split import Split, make_split
from fedmeta.evaluation.evaluator import Evaluator
from fedmeta.learning.engine import Engine
from fedmeta.progress import Progress
from fedmeta.workers import Workers


@dataclass(frozen=True)
class Experiment:
    config: Config  # with no `auto`, so that a resumed run cannot choose differently
    split: Split
    dataset_sha256: str

    @classmethod
    def prepare(cls, config: Config, progress: Progress) -> Self:
        images, root = load_images(config.data, progress)
        default_target, default_backdoor = RESERVED[images.name]
        target = config.attack.target or default_target
        backdoor = config.attack.backdoor or default_backdoor
        split = make_split(
            images,
            seed=config.data.split_seed,
            clients=config.federation.clients,
            attacker=config.attacker,
            target=target,
            backdoor=backdoor,
            share_backdoor=config.attack.case != "a",
        )
        settled = replace(
            config,
            engine="cpu" if config.engine == "auto" else config.engine,
            data=replace(config.data, name=images.name, root=str(root.resolve()) if root else None),
            attack=replace(config.attack, target=target, backdoor=backdoor),
        )
        return cls(settled, split, images.sha256)

    @property
    def trigger(self) -> Trigger:
        return TRIGGERS[self.config.attack.trigger]

    def evaluator(self, engine: Engine, workers: Workers) -> Evaluator:
        settings = self.config.eval
        seed = self.config.seed if settings.seed is None else settings.seed
        return Evaluator(engine, workers, self.split, self.trigger, settings, seed)

    def drawings(self) -> dict[str, Pixels]:
        """Return the report's pictures, as (character, drawing, row, column)."""
        backdoor = [character.heldout for character in self.split.backdoor]
        return {
            "target": self.split.target.heldout[None],
            "backdoor": np.stack(backdoor),
            "triggered": np.stack([self.trigger(drawings) for drawings in backdoor]),
        }
