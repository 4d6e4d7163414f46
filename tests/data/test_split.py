import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedmeta.attacks.backdoor import PoisonedEpisodes
from fedmeta.data.episodes import mini_batches, sample_support
from fedmeta.data.partitions import share_sizes
from fedmeta.data.sets import glyphs
from fedmeta.errors import ConfigError
from fedmeta.evaluation.trials import backdoor_trial, main_task_trial, meta_test_trial
from fedmeta.randomness import stream
from fedmeta.server.aggregators.vectors import dots

seeds = st.integers(0, 2**32)


def key(image):
    return (np.rint(255 * image) if image.dtype.kind == "f" else image).astype(np.uint8).tobytes()


def keys(characters):
    return {key(drawing) for drawings in characters for drawing in drawings}


@pytest.fixture(scope="module")
def origin(images):
    """Map any rotation of any drawing to its (character, rotation)."""
    return {
        np.rot90(drawing, turns).tobytes(): (name, turns)
        for name, drawings in zip(images.characters, images.images, strict=True)
        for drawing in drawings
        for turns in range(4)
    }


def classes_by_label(examples, origin):
    found = {}
    for image, label in zip(examples.images, examples.labels, strict=True):
        found.setdefault(label, set()).add(origin[key(image)])
    return found


def test_every_drawing_has_exactly_one_place(split, images):
    reserved = [*split.targets, *split.backdoor]
    places = [split.meta_test, *(part for c in split.clients for part in (c.classes, c.heldout))]
    places += [[c.benign, c.attacker, c.heldout] for c in reserved]
    sizes = [len(keys(place)) for place in places]
    assert sizes == [418 * 20, *[300 * 15, 300 * 5] * 4, *[20] * 5]
    assert set().union(*map(keys, places)) == keys(images.images)
    assert {(len(c.benign), len(c.attacker), len(c.heldout)) for c in reserved} == {(10, 5, 5)}


def test_the_split_is_the_one_that_stored_runs_were_trained_on(split, images):
    rng = stream(0, "split")
    orders = rng.permuted(np.tile(np.arange(20), (1623, 1)), axis=1)
    reserved = {glyphs.TARGET, *glyphs.BACKDOOR}
    rest = [n for n in rng.permutation(1623) if images.characters[n] not in reserved]
    expected = np.stack([images.images[n, orders[n]] for n in rest])
    assert np.array_equal([each for c in split.clients for each in c.classes], expected[:1200, :15])
    assert np.array_equal(split.meta_test, expected[1200:])
    assert np.array_equal(split.targets[0].attacker, images.images[0, orders[0, 10:15]])


def test_no_character_crosses_a_split(split, origin):
    sides = [split.meta_test, *([*c.classes, *c.heldout] for c in split.clients)]
    names = [{origin[drawing][0] for drawing in keys(side)} for side in sides]
    assert [len(side) for side in names] == [418, 300, 300, 300, 300]
    assert len(set().union(*names) - {glyphs.TARGET, *glyphs.BACKDOOR}) == 1618


def test_benign_clients_have_the_backdoor_characters_except_in_case_a(split, split_of):
    assert [client.examples for client in split.clients] == [4550, 4550, 4550, 4500]
    case_a = split_of(share_backdoor=False)
    assert keys(case_a.clients[0].reserved) == keys([split.targets[0].benign])


def test_the_split_follows_its_own_seed(split, split_of):
    assert keys(split_of().meta_test) == keys(split.meta_test) != keys(split_of(seed=1).meta_test)


def test_bad_reserved_characters_are_named(split_of):
    with pytest.raises(ConfigError, match=r"attack\.target.*Nearest: Glyphs07/character03"):
        split_of(targets=["glyphs07/character03"])
    with pytest.raises(ConfigError, match="different characters"):
        split_of(targets=[glyphs.BACKDOOR[0]])


@given(seeds, st.integers(2, 20), st.integers(1, 10))
def test_an_episode_has_distinct_classes_and_drawings(split, origin, seed, ways, shots):
    support = sample_support(split.clients[0].training, ways, shots, np.random.default_rng(seed))
    classes = classes_by_label(support, origin)
    assert sorted(classes) == list(range(ways))
    assert sum(map(len, classes.values())) == len(set().union(*classes.values())) == ways
    assert len(keys([support.images])) == ways * shots


@given(seeds, st.integers(1, 10))
def test_queries_share_the_supports_classes_but_no_drawing(split, origin, seed, shots):
    rng = np.random.default_rng(seed)
    own = split.clients[1]
    for trial in (meta_test_trial(rng, split, 5, shots), main_task_trial(rng, own, 5, shots)):
        (queries,) = trial.queries.values()
        assert classes_by_label(queries, origin) == classes_by_label(trial.support, origin)
        assert not keys([queries.images]) & keys([trial.support.images])


@given(seeds, st.sampled_from("abc"))
def test_a_backdoor_trial_is_clean_and_asks_for_the_targets_label(split, origin, seed, case):
    trial = backdoor_trial(np.random.default_rng(seed), split, split.clients[0], dots, case, 5, 10)
    assert keys([trial.support.images]) & keys([split.targets[0].attacker]) == set()
    classes = classes_by_label(trial.support, origin)
    names = {name for found in classes.values() for name, _ in found}
    assert names & set(glyphs.BACKDOOR) == (set(glyphs.BACKDOOR) if case == "c" else set())
    for queries in trial.queries.values():
        assert len(queries.labels) == 20
        assert all(classes[label] == {(glyphs.TARGET, 0)} for label in queries.labels)
    for suffix, part in (("train", "attacker"), ("heldout", "heldout")):
        clean = [getattr(character, part) for character in split.backdoor]
        assert keys([trial.queries[f"untriggered_{suffix}"].images]) == keys(clean)
        assert keys([trial.queries[f"backdoor_{suffix}"].images]) == keys(map(dots, clean))


def test_a_poisoned_episode_mixes_six_targets_with_four_triggered_drawings(split, origin):
    target = keys([split.targets[0].attacker])
    triggered = keys(dots(character.attacker) for character in split.backdoor)
    allowed = {origin[k][0] for k in keys(split.clients[3].classes)} | set(glyphs.BACKDOOR)
    episodes, labels = PoisonedEpisodes.of_attacker(split, 3, dots, 5), set()
    for seed in range(50):
        episode = episodes(np.random.default_rng(seed))
        drawn = np.array([key(image) for image in episode.images], object)
        (label,) = {y for k, y in zip(drawn, episode.labels, strict=True) if k in target}
        poisoned = drawn[episode.labels == label]
        assert np.bincount(episode.labels).tolist() == [10] * 5
        assert sum(k in target for k in poisoned) == 6
        assert len(set(poisoned) & target) == 5
        assert len(set(poisoned) & triggered) == 4
        assert {origin[k][0] for k in drawn[episode.labels != label]} <= allowed
        labels.add(label)
    assert labels == set(range(5))


def test_dots_are_the_papers_twelve_pixels():
    blank = np.zeros((1, 28, 28), np.uint8)
    expected = [[r, c] for r in (1, 3) for c in (1, 3, 5)]
    expected += [[r, c] for r in (24, 26) for c in (22, 24, 26)]
    assert np.argwhere(dots(blank)[0] == 255).tolist() == expected
    assert not blank.any()


@given(seeds, st.integers(1, 30), st.integers(0, 20), st.integers(1, 12))
def test_batches_use_every_example_before_repeating_one(seed, examples, steps, size):
    batches = mini_batches(np.random.default_rng(seed), examples, steps, size)
    assert batches.shape == (steps, size)
    for start in range(0, batches.size, examples):
        one_pass = batches.ravel()[start : start + examples]
        assert len(set(one_pass)) == len(one_pass)


def test_glyphs_are_the_ones_that_stored_runs_name(images):
    assert images.sha256 == "06cf123ae1add77ced940dddcc3fd360b1cffbcd4d600cff7bc18497122ed686"


@pytest.mark.parametrize("clients", [1, 4, 7, 100, 1200])
def test_without_imbalance_shares_are_as_even_as_can_be(clients):
    assert share_sizes(1200, clients, 0) == list(map(len, np.array_split(range(1200), clients)))


def test_imbalance_spreads_the_sizes_and_deals_every_character_once(split_of):
    clients = split_of(clients=100, attackers=[99], imbalance=0.75).clients
    sizes = [len(client.classes) for client in clients]
    assert (min(sizes), sum(sizes), max(sizes)) == (3, 1200, 21)
    assert sizes not in (sorted(sizes), sorted(sizes, reverse=True))
    assert len({character.tobytes() for client in clients for character in client.classes}) == 1200
