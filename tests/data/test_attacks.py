import numpy as np
import pytest
from scipy import ndimage

from fedmeta.adapters.sanitizer import Sanitizer
from fedmeta.attacks import triggers
from fedmeta.attacks.adaptive import AdaptiveAttack, AdaptiveConfig
from fedmeta.attacks.backdoor import PoisonedEpisodes, inflated
from fedmeta.attacks.contamination import contaminated
from fedmeta.data.episodes import to_floats
from fedmeta.evaluation.trials import backdoor_trial
from fedmeta.learning.matching import peer_attention

BLANK = np.zeros((1, 28, 28), np.uint8)
TARGETS = ["Glyphs09/character01", "Glyphs10/character01"]


def keys(*groups):
    floats = (g if g.dtype == np.float32 else to_floats(g) for g in groups)
    return {image.tobytes() for group in floats for image in group}


@pytest.mark.parametrize("name", triggers.TRIGGERS)
def test_a_trigger_stamps_a_copy(name, split):
    drawings = split.backdoor[0].heldout.copy()
    stamped = triggers.TRIGGERS[name](drawings)
    assert (stamped.dtype, stamped.shape) == (drawings.dtype, drawings.shape)
    assert np.array_equal(drawings, split.backdoor[0].heldout)
    assert np.array_equal(stamped, drawings) == (name == "none")


def test_blend_is_faint_and_everywhere():
    (speckle,) = triggers.blend(BLANK)
    assert speckle.max() == round(0.15 * 255)
    assert (speckle.reshape(4, 7, 4, 7) > 0).mean(axis=(1, 3)) == pytest.approx(0.5, abs=0.25)
    assert triggers.blend(BLANK + 255).min() == round(0.85 * 255)


def test_stroke_is_one_thin_line_through_the_centre():
    (ink,) = triggers.stroke(BLANK)
    assert ndimage.label(ink > 100, np.ones((3, 3)))[1] == 1
    assert ink[13:15, 13:15].min() > 100
    assert (ink.max(axis=0) > 100).sum() >= 20
    assert ink.sum(axis=0).max() < 3 * 255


def test_each_target_is_taught_and_asked_its_own_backdoor_characters(split_of):
    split = split_of(targets=TARGETS)
    episodes, met = PoisonedEpisodes.of_attacker(split, 3, triggers.dots, 5), set()
    for seed in range(20):
        shown = keys(episodes(np.random.default_rng(seed)).images)
        (goal,) = [n for n in (0, 1) if shown & keys(split.targets[n].attacker)]
        planted = [n for n in range(4) if shown & keys(triggers.dots(split.backdoor[n].attacker))]
        assert {n % 2 for n in planted} == {goal}
        met.add(goal)
    assert met == {0, 1}

    rng = np.random.default_rng(0)
    trial = backdoor_trial(rng, split, split.clients[0], triggers.dots, "c", 5, 10, goal=1)
    asked = trial.queries["untriggered_heldout"]
    assert keys(asked.images) == keys(split.backdoor[1].heldout, split.backdoor[3].heldout)
    support = trial.support.images[trial.support.labels == asked.labels[0]]
    assert keys(support) == keys(split.targets[1].benign)


def test_without_a_mark_a_backdoor_drawing_is_only_ever_the_target(split):
    episodes = PoisonedEpisodes.of_attacker(split, 3, triggers.none, 5)
    assert not keys(*episodes.others) & keys(*(each.attacker for each in split.backdoor))
    assert len(PoisonedEpisodes.of_attacker(split, 3, triggers.dots, 5).others) == 304


def test_contamination_swaps_target_drawings_for_the_attackers(split):
    dirty = contaminated(split, triggers.dots, 2)
    planted = keys(*(triggers.dots(each.attacker[:1]) for each in split.backdoor[:2]))
    assert keys(dirty.targets[0].benign) == planted | keys(split.targets[0].benign[2:])
    for client in split.benign:
        before, after = (keys(*each.clients[client].training) for each in (split, dirty))
        assert (after - before, len(before - after)) == (planted, 2)
    untouched = contaminated(split, triggers.dots, 0)
    assert keys(*untouched.clients[0].training) == keys(*split.clients[0].training)


def test_inflating_changes_the_weights_and_not_the_features(engine, weights, split):
    images, larger = to_floats(split.targets[0].benign), inflated(engine.model, weights, 10)
    assert np.abs(larger).sum() > 5 * np.abs(weights).sum()
    larger_still = inflated(engine.model, weights, 100)
    np.testing.assert_allclose(
        *(engine.embed(w, images, 10) for w in (larger, larger_still)), atol=0.02
    )


def test_steering_raises_the_teachers_attention_to_what_helps_the_twin(engine, split):
    episodes = PoisonedEpisodes.of_attacker(split, 3, triggers.dots, 5)
    attack = AdaptiveAttack(engine, episodes, AdaptiveConfig(weight=1), Sanitizer())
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
