"""The adapters. Each leaves the shared weights as they were, and never sees a trigger."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from fedmeta.adapters import predictors, tuning
from fedmeta.adapters.noise import with_noise
from fedmeta.adapters.predictors import Predictor, Rule
from fedmeta.adapters.pruning import VALIDATION_EPISODES, prune
from fedmeta.adapters.sanitizer import TEACHER_COST, distil, without_teacher
from fedmeta.adapters.tuning import Episode, Tuning
from fedmeta.arrays import Floats
from fedmeta.config.schema import EvalConfig
from fedmeta.data.episodes import Examples
from fedmeta.learning.engines.base import Engine, Learner

_FORWARD_COST = 1 / 3  # of a training pass


@dataclass(frozen=True)
class Preparation:
    """What a client does once for each shared model, on its own data."""

    run: Callable[..., Floats]  # (engine, weights, own characters, rng, settings) to new weights
    cost: Callable[[Any], float]  # of the settings, in images trained on


DISTILLATION = Preparation(
    distil, lambda s: s.steps * s.batch_size * (1 + TEACHER_COST * bool(s.trust))
)
PRUNING = Preparation(prune, lambda _: VALIDATION_EPISODES * 50 * _FORWARD_COST)


@dataclass(frozen=True)
class Adapter:
    name: str  # also the key of its settings under `eval`
    about: str  # for the report
    tuning: Tuning | None  # None: apply `rule` to the features as they are
    preparation: Preparation | None = None
    noisy: bool = False
    uses_weights: bool = True
    rule: Callable[[Any], Rule] = lambda _: predictors.cosine_to_class_means  # of the settings

    def settings(self, config: EvalConfig) -> Any:
        if self.name == "local_only":
            return without_teacher(config.sanitize)
        return getattr(config, self.name, None)

    def adapt(
        self,
        engine: Engine,
        weights: Floats,
        support: Examples,
        rng: np.random.Generator,
        settings: Any,
        stops: Sequence[int] = (),
    ) -> Iterator[Predictor]:
        """Yield the adapted model, or with `stops` the model after each of those steps.

        `weights` are the result of the adapter's preparation, if it has one.
        """
        if self.tuning is None:
            yield Predictor(engine, weights, support, self.rule(settings))
            return
        if self.noisy:
            keep = settings.keep if self.uses_weights else 0
            weights = with_noise(engine.model, weights, rng, keep)
        episode = Episode(engine, Learner.starting_from(weights), support, rng)
        yield from self.tuning.run(episode, settings, stops or [settings.steps])

    def cost(self, settings: Any, support: int, stops: Sequence[int] = ()) -> float:
        """Return an episode's cost, in images trained on."""
        # Predicting embeds the support set and some fifty queries.
        predicting = max(len(stops), 1) * (support + 50) * _FORWARD_COST
        if self.tuning is None:
            return predicting
        batch = support if self.tuning.embeds_whole_support else settings.batch_size
        return float(predicting + (stops[-1] if stops else settings.steps) * batch)


ADAPTERS = {
    adapter.name: adapter
    for adapter in (
        Adapter("finetune", "takes supervised steps on the support set", tuning.SUPERVISED),
        Adapter("sgd", "takes a few plain gradient steps, as MAML's inner loop does", tuning.SGD),
        Adapter(
            "prototypes",
            "chooses the nearest class mean, with no training",
            None,
            rule=lambda _: predictors.distance_to_class_means,
        ),
        Adapter(
            "attention",
            "attends to the support set by cosine, with no training",
            None,
            rule=lambda settings: partial(predictors.scaled_attention, settings.scale),
        ),
        Adapter(
            "fixed_head",
            "uses the supervised head as it is, and matches class means for unseen classes",
            None,
            rule=lambda _: predictors.fixed_head,
        ),
        Adapter(
            "matching",
            "is the thesis's defence: it fine-tunes the embedding as a matching network",
            tuning.MATCHING,
        ),
        Adapter(
            "prototypical",
            "fine-tunes the embedding as a prototypical network",
            tuning.PROTOTYPICAL,
        ),
        Adapter(
            "noisy_matching",
            "is the paper's defence: noise on the weights, then matching with gates and scales",
            tuning.GATED,
            noisy=True,
        ),
        Adapter(
            "noisy_prototypical",
            "adds noise to the weights, then fine-tunes a prototypical network",
            tuning.PROTOTYPICAL,
            noisy=True,
        ),
        Adapter(
            "noisy_finetune",
            "adds noise to the weights, then takes supervised steps",
            tuning.SUPERVISED,
            noisy=True,
        ),
        Adapter(
            "noisy_shifted",
            "adds noise to the weights, relearns from shifted images and matches class means",
            tuning.SHIFTED,
            noisy=True,
        ),
        Adapter(
            "fine_pruning",
            "prunes the last block's least active channels, then takes supervised steps",
            tuning.SUPERVISED,
            PRUNING,
        ),
        Adapter(
            "sanitize",
            "trains a fresh matching network on the client's own data, with the shared model as "
            "a teacher, and matches class means",
            None,
            DISTILLATION,
        ),
        Adapter(
            "local_only",
            "is the sanitizer with no teacher and the same compute: it owes nothing to the "
            "federation",
            None,
            DISTILLATION,
            uses_weights=False,
        ),
        Adapter(
            "scratch",
            "learns from a random start on the shifted support set alone",
            tuning.SHIFTED,
            noisy=True,
            uses_weights=False,
        ),
    )
}
