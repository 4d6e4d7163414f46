import numpy as np
import pytest

from fedmeta.core.errors import ConfigError
from fedmeta.core.randomness import stream
from fedmeta.data.partitions import share_sizes
from fedmeta.data.sets import glyphs
from tests.drawings import keys, origins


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


def test_no_character_crosses_a_split(split):
    sides = [split.meta_test, *([*c.classes, *c.heldout] for c in split.clients)]
    names = [{origins()[drawing][0] for drawing in keys(side)} for side in sides]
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


@pytest.mark.parametrize("clients", [1, 4, 7, 100, 1200])
def test_without_imbalance_shares_are_as_even_as_can_be(clients):
    assert share_sizes(1200, clients, 0) == list(map(len, np.array_split(range(1200), clients)))


def test_imbalance_spreads_the_sizes_and_deals_every_character_once(split_of):
    clients = split_of(clients=100, attackers=[99], imbalance=0.75).clients
    sizes = [len(client.classes) for client in clients]
    assert (min(sizes), sum(sizes), max(sizes)) == (3, 1200, 21)
    assert sizes not in (sorted(sizes), sorted(sizes, reverse=True))
    assert len({character.tobytes() for client in clients for character in client.classes}) == 1200
