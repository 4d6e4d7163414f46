import numpy as np
import pytest

from fedmeta.adapters.attention_distil import AttentionDistil
from fedmeta.attacks.adaptive import AdaptiveConfig, Steering
from fedmeta.attacks.backdoor import PoisonedEpisodes
from fedmeta.attacks.triggers.marks import Dots
from fedmeta.learning.losses import peer_attention


def test_steering_raises_the_teachers_attention_to_what_helps_the_twin(engine, split):
    episodes = PoisonedEpisodes.of_attacker(split, 3, Dots(), 5)
    attack = Steering(engine, episodes, AdaptiveConfig(weight=1), AttentionDistil())
    rng = np.random.default_rng(0)
    features, direction, advantage = (
        rng.random((6, 9)),
        rng.normal(size=(6, 9)),
        rng.normal(size=(6, 6)),
    )

    def gain(features):
        return (peer_attention(features, 25) * advantage / advantage.std()).sum(axis=1).mean()

    # With labels that the teacher already meets, only the steering is left.
    gradient = attack._steering_gradient(features, advantage, peer_attention(features, 25))
    slope = (gain(features + 1e-6 * direction) - gain(features - 1e-6 * direction)) / 2e-6
    assert (gradient * direction).sum() == pytest.approx(-slope, rel=1e-5)
