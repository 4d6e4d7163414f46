"""The defence of Chen, Golubchik and Paolieri (2020), and its variants: noise, then training."""

from dataclasses import dataclass
from functools import partial

from fedmeta.adapters.finetune import Finetune
from fedmeta.adapters.metric import PrototypicalTuning
from fedmeta.adapters.predictors import Rule
from fedmeta.adapters.scratch import Shifted
from fedmeta.adapters.tuning import Episode, Fit, Tuning
from fedmeta.arrays import Floats, Rng
from fedmeta.data.episodes import mini_batches
from fedmeta.learning.engines.base import turns
from fedmeta.learning.gated import GatedAttention
from fedmeta.learning.models.base import Model
from fedmeta.settings import positive, setting


def with_noise(model: Model, weights: Floats, rng: Rng, keep: float) -> Floats:
    """Return delta * theta + (1 - delta) * a fresh initialisation, where delta is `keep`."""
    fresh = model.initialize(rng)
    return keep * weights + (1 - keep) * fresh if keep else fresh


@dataclass
class _Noisy(Tuning):
    keep: float = setting(0.3, "δ, the share of the shared weights that noise leaves.", (0, 1))

    def start(self, model: Model, weights: Floats, rng: Rng) -> Floats:
        return with_noise(model, weights, rng, self.keep)


@dataclass
class NoisyMatching(_Noisy):
    name = "noisy_matching"
    about = "is the paper's defence: noise on the weights, then matching with gates and scales"
    whole_support = True

    frozen_steps: int = setting(20, "The steps on the gates and scales alone.", (0, 10_000))
    scale: float = setting(10.0, "Where each class's scale starts.", positive(80))

    def begin(self, episode: Episode) -> tuple[Fit, Rule]:
        images, labels = episode.support.images, episode.support.labels
        head = GatedAttention(labels, episode.engine.model.features, self.scale)
        frozen = episode.engine.embed(episode.learner.weights, images, len(labels))
        batches = mini_batches(episode.rng, len(labels), self.frozen_steps, self.batch_size)
        for some in turns(batches):
            for batch in some:
                head.learn(frozen, batch, self.rate)
        fit = episode.fit_features(partial(head.learn, rate=self.rate), self.rate)
        return fit, lambda _, queries, support: head.probabilities(queries, support)


@dataclass
class NoisyPrototypical(_Noisy, PrototypicalTuning):
    name = "noisy_prototypical"
    about = "adds noise to the weights, then fine-tunes a prototypical network"


@dataclass
class NoisyFinetune(_Noisy, Finetune):
    name = "noisy_finetune"
    about = "adds noise to the weights, then takes supervised steps"
    fine_tunes = False


@dataclass
class NoisyShifted(Shifted, _Noisy):
    name = "noisy_shifted"
    about = "adds noise to the weights, relearns from shifted images and matches class means"
