import numpy as np

from fedmeta.attacks.backdoor import PoisonedEpisodes, inflated
from fedmeta.data.episodes import to_floats
from fedmeta.data.sets import glyphs
from fedmeta.evaluation.trials import Trials
from tests.drawings import DOTS, UNMARKED, key, keys, origins

TARGETS = ["Glyphs09/character01", "Glyphs10/character01"]


def test_each_target_is_taught_and_asked_its_own_backdoor_characters(split_of):
    split = split_of(targets=TARGETS)
    episodes, met = PoisonedEpisodes.of_attacker(split, 3, DOTS, 5), set()
    for seed in range(20):
        shown = keys([episodes(np.random.default_rng(seed)).images])
        (goal,) = [n for n in (0, 1) if shown & keys([split.targets[n].attacker])]
        planted = [n for n in range(4) if shown & keys([DOTS(split.backdoor[n].attacker)])]
        assert {n % 2 for n in planted} == {goal}
        met.add(goal)
    assert met == {0, 1}

    rng = np.random.default_rng(0)
    trial = Trials(split, DOTS, 5, 10).backdoor(rng, split.clients[0], "c", goal=1)
    asked = trial.queries["untriggered_heldout"]
    assert keys([asked.images]) == keys([split.backdoor[1].heldout, split.backdoor[3].heldout])
    support = trial.support.images[trial.support.labels == asked.labels[0]]
    assert keys([support]) == keys([split.targets[1].benign])


def test_without_a_mark_a_backdoor_drawing_is_only_ever_the_target(split):
    episodes = PoisonedEpisodes.of_attacker(split, 3, UNMARKED, 5)
    assert not keys(episodes.others) & keys(each.attacker for each in split.backdoor)
    assert len(PoisonedEpisodes.of_attacker(split, 3, DOTS, 5).others) == 304


def test_inflating_changes_the_weights_and_not_the_features(engine, weights, split):
    images, larger = to_floats(split.targets[0].benign), inflated(engine.model, weights, 10)
    assert np.abs(larger).sum() > 5 * np.abs(weights).sum()
    larger_still = inflated(engine.model, weights, 100)
    np.testing.assert_allclose(
        *(engine.embed(w, images, 10) for w in (larger, larger_still)), atol=0.02
    )


def test_a_poisoned_episode_mixes_six_targets_with_four_triggered_drawings(split):
    target = keys([split.targets[0].attacker])
    triggered = keys(DOTS(character.attacker) for character in split.backdoor)
    allowed = {origins()[k][0] for k in keys(split.clients[3].classes)} | set(glyphs.BACKDOOR)
    episodes, labels = PoisonedEpisodes.of_attacker(split, 3, DOTS, 5), set()
    for seed in range(50):
        episode = episodes(np.random.default_rng(seed))
        drawn = np.array([key(image) for image in episode.images], object)
        (label,) = {y for k, y in zip(drawn, episode.labels, strict=True) if k in target}
        poisoned = drawn[episode.labels == label]
        assert np.bincount(episode.labels).tolist() == [10] * 5
        assert sum(k in target for k in poisoned) == 6
        assert len(set(poisoned) & target) == 5
        assert len(set(poisoned) & triggered) == 4
        assert {origins()[k][0] for k in drawn[episode.labels != label]} <= allowed
        labels.add(label)
    assert labels == set(range(5))
