"""Choosing what a client trains by."""

from collections.abc import Callable, Iterator
from functools import partial

from fedmeta.config.schema import AlgorithmConfig
from fedmeta.learning.algorithms.episodic import episodic, fomaml, matching, prototypical
from fedmeta.learning.algorithms.reptile import reptile
from fedmeta.learning.algorithms.supervised import supervised
from fedmeta.plugins import Plugin

ALGORITHMS = ("reptile", "fomaml", "maml", "prototypical", "matching", "supervised")

Trainer = Callable[..., Iterator[int]]  # is called as `reptile` is

_WHOLE: dict[str, Trainer] = {"reptile": reptile, "supervised": supervised}
_GRADIENTS = {each.__name__: each for each in (fomaml, prototypical, matching)}


def create_trainer(settings: AlgorithmConfig, own: Plugin | None = None) -> Trainer:
    if settings.name in _WHOLE:
        return _WHOLE[settings.name]
    if settings.name in _GRADIENTS:
        return partial(episodic, partial(_GRADIENTS[settings.name], settings))
    from fedmeta.learning.losses import Algorithm, Maml, loss_gradient  # loads PyTorch

    if settings.name == "maml":
        return partial(episodic, partial(loss_gradient, Maml(settings.steps, settings.rate), None))
    assert own
    return partial(episodic, partial(loss_gradient, own.build(Algorithm), own))
