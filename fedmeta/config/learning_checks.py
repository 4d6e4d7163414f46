"""Models, algorithms, engines and adapters that cannot go together."""

from collections.abc import Collection, Iterator

from fedmeta.adapters.adapters import ADAPTERS
from fedmeta.config.plugin import CUSTOM
from fedmeta.config.schema import Config
from fedmeta.learning.engines.base import ENGINES, engines_for
from fedmeta.learning.models.conv4 import MODELS
from fedmeta.learning.trainers import ALGORITHMS

RANGES: dict[str, tuple[float, float]] = {"algorithm.steps": (1, 100)}
CHOICES: dict[str, Collection[object]] = {
    "engine": ENGINES,
    "model.name": (*MODELS, CUSTOM),
    "algorithm.name": (*ALGORITHMS, CUSTOM),
    "algorithm.adapter": ADAPTERS,
    "eval.adapters": ADAPTERS,
}


def learning_problems(config: Config) -> Iterator[str]:
    model, algorithm = config.model.name, config.algorithm.name
    adapters = {config.algorithm.adapter, *config.eval.adapters}
    if config.engine not in ("auto", *(able := engines_for(model, algorithm))):
        yield (
            f"engine={config.engine} cannot train model={model} by algorithm={algorithm}. "
            f"Choose from: auto, {', '.join(able)}."
        )
    if algorithm not in ("reptile", "supervised") and config.task.shots < 2:
        yield (
            f"algorithm={algorithm} divides an episode into support and queries, so it needs "
            "task.shots of 2 or more. To measure with one shot, set eval.shots=1."
        )
    if algorithm != "supervised" and "fixed_head" in adapters:
        yield "The adapter fixed_head needs a head of all classes, from algorithm=supervised."
    if algorithm == "supervised" and config.generated_characters:
        yield "algorithm=supervised needs a label for each class, which data.characters lack."
    if algorithm == "supervised" and config.data.rotations:
        yield "algorithm=supervised learns upright classes. Leave data.rotations unset."
    if model == CUSTOM and "fine_pruning" in adapters:
        yield "The adapter fine_pruning prunes Conv4's last block, which your model lacks."
    if model == CUSTOM and config.attack.inflate != 1:
        yield "attack.inflate scales Conv4's filters, which your model lacks."
