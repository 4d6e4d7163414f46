from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fedmeta.attacks.backdoor import contaminated
from fedmeta.core.errors import ConfigError, DataError
from fedmeta.data.generated import Alphabets
from fedmeta.data.imageset import ImageSet
from fedmeta.data.reserved import attack_classes
from fedmeta.data.settings import DataSettings
from fedmeta.data.split import make_split

SHARDS = {"partition": "shards", "test_classes": 7}  # of 25 classes, the clients get 15


def numbered_set(counts):
    """An image's two pixels give its class and its number."""
    names = [f"alphabet{n % 7}/{n:03}" for n in range(len(counts))]
    classes = [np.uint8([[[n, k]] for k in range(count)]) for n, count in enumerate(counts)]
    return ImageSet("folder", names, classes, drawings=False)


def split_up(images, clients=3, *, seed=0, rotations=1, ways=3, **settings):
    targets, backdoor = attack_classes(images, [], [])
    data = DataSettings(split_seed=seed, rotations=rotations > 1, **settings)
    roles = {"attackers": [clients - 1], "targets": targets, "backdoor": backdoor}
    return make_split(images, data, clients=clients, share_backdoor=True, ways=ways, **roles)


def classes_in(groups):
    return [int(np.unique(each[:, 0, 0]).item()) for each in groups]


@given(
    st.lists(st.integers(2, 40), min_size=50, max_size=70),
    st.sampled_from(
        [{}, {"imbalance": 0.5}, {"partition": "alphabet"}, {"partition": "dirichlet"}]
    ),
    st.integers(0, 2**32),
)
def test_every_partition_keeps_its_promises(counts, partition, seed):
    images = numbered_set([*counts, 3, 3, 3, 3, 3])
    split = split_up(images, seed=seed, **partition)
    reserved = [*split.targets, *split.backdoor]
    parts = [part for each in reserved for part in (each.benign, each.attacker, each.heldout)]
    dealt = [each for client in split.clients for each in (*client.classes, *client.heldout)]
    placed = [*parts, *dealt, *split.meta_test]
    assert min(map(len, placed)) >= 1
    assert sorted(np.concatenate(placed).tolist()) == np.concatenate(images.images).tolist()
    sides = [set(classes_in(side)) for side in (parts, dealt, split.meta_test)]
    assert sum(map(len, sides)) == len(images.characters)
    assert split.classes == len(split.names) == len(sides[0] | sides[1])
    assert [split.names[each.label] for each in reserved] == [each.name for each in reserved]
    for client in split.clients:
        assert len(set(classes_in(client.classes))) == len(client.classes) >= 3
        assert classes_in(client.classes) == classes_in(client.heldout)
        named = [images.characters[n] for n in classes_in(client.training)]
        assert [split.names[label] for label in client.labels] == named
    assert np.array_equal(
        *map(np.concatenate, (split.meta_test, split_up(images, seed=seed).meta_test))
    )


def test_an_alphabet_is_one_clients_and_sizes_stay_close(split_of):
    split = split_of(partition="alphabet", clients=10, attackers=[9])
    alphabets = [
        {split.names[label].split("/")[0] for label in client.labels[: len(client.classes)]}
        for client in split.clients
    ]
    assert sum(map(len, alphabets)) == len(set().union(*alphabets)) == 55
    sizes = [len(client.classes) for client in split.clients]
    assert max(sizes) - min(sizes) <= 30  # one alphabet


@pytest.mark.parametrize("alpha", [0.1, 1, 100])
def test_a_dirichlet_share_has_the_distributions_variance(alpha):
    images, clients, lots = numbered_set([200] * 250), 4, 50
    split = split_up(images, clients, partition="dirichlet", alpha=alpha)
    shares = np.zeros((clients, 250))
    for row, client in zip(shares, split.clients, strict=True):
        sizes = [len(a) + len(b) for a, b in zip(client.classes, client.heldout, strict=True)]
        row[classes_in(client.classes)] = np.divide(sizes, 200)
    total = clients * alpha  # the Dirichlet-multinomial's variance
    variance = (1 / clients) * (1 - 1 / clients) * (lots + total) / (lots * (1 + total))
    assert shares[:, shares.any(axis=0)].var() == pytest.approx(variance, rel=0.15)


def test_unequal_is_imbalance_by_another_name(prepare):
    config, _, unequal = prepare("data=glyphs", "data.partition=unequal")
    assert config.data.imbalance == 0.5
    assert sorted(len(client.classes) for client in unequal.clients) == [300, 900]
    by_imbalance = prepare("data=glyphs", "data.imbalance=0.5")[2]
    assert [c.labels for c in by_imbalance.clients] == [c.labels for c in unequal.clients]


@pytest.mark.parametrize(
    ("classes", "settings", "cause"),
    [
        (12, {"ways": 4}, "leaves client 0 with 2 classes.*2 are the attack's, 4 are for meta"),
        (5, {}, "needs that many classes for meta-test"),
        (30, {"test_classes": 2}, r"data\.test_classes"),
        (60, {"partition": "alphabet", "clients": 8}, "has 7 alphabets"),
        (30, {"partition": "dirichlet", "clients": 50}, "too few to give each of 50 clients"),
        (30, {"partition": "dirichlet", "clients": 12, "alpha": 0.01}, r"raise data\.alpha"),
    ],
)
def test_a_partition_without_enough_classes_is_explained(classes, settings, cause):
    with pytest.raises(ConfigError, match=cause):
        split_up(numbered_set([12] * classes), **settings)


def test_attack_classes_are_large_training_classes_and_leave_the_users_choice():
    images = numbered_set([2, 5, 30, 30, 30] * 10)
    images = replace(images, test=images.characters[2::5])
    (target,), backdoor = attack_classes(images, [], [])
    assert len({target, *backdoor}) == 5
    assert {images.characters.index(name) % 5 for name in (target, *backdoor)} <= {3, 4}
    targets, others = attack_classes(images, [backdoor[0]], [])
    assert (targets, sorted(others)) == ([backdoor[0]], sorted([target, *backdoor[1:]]))
    assert attack_classes(images, [], [target])[0][0] in backdoor
    with pytest.raises(DataError, match="alphabet0/000 has 2 images"):
        attack_classes(images, ["alphabet0/000"], [])
    with pytest.raises(DataError, match="3 images or more"):
        attack_classes(numbered_set([2] * 20), [], [])


@pytest.fixture
def sites(tmp_path, write_classes):
    """Three clients, of which one has no class to spare. All have the class `common`."""
    counts = {"east": 6, "north": 1, "west": 6}
    names = [f"{site}/{site}{n}" for site, count in counts.items() for n in range(count)]
    write_classes(tmp_path / "sites", [*names, *(f"{site}/common" for site in counts)])
    return tmp_path / "sites"


def by_folder(prepare, sites, *more):
    settings = ["data=folder", f"data.root={sites}", "data.partition=folders", "task.ways=2"]
    return prepare(*settings, *more, small=["task.shots=1"])


def test_each_client_gets_only_its_own_folders_images(sites, prepare):
    config, images, split = by_folder(prepare, sites)
    assert (config.federation.clients, images.clients) == (3, ["east", "north", "west"])
    assert [len(client.classes) for client in split.clients] == [5, 2, 5]
    for site, client in zip(images.clients, split.clients, strict=True):
        for label, *parts in zip(client.labels, client.classes, client.heldout, strict=False):
            files = (sites / site / split.names[label]).iterdir()
            expected = {Image.open(file).tobytes() for file in files}
            assert {image.tobytes() for image in np.concatenate(parts)} == expected
    assert all(split.names.index("common") in client.labels for client in split.clients)


def test_client_folders_that_cannot_be_used_are_explained(sites, prepare, write_classes):
    with pytest.raises(ConfigError, match=r"Set federation\.clients=3, not 5"):
        by_folder(prepare, sites, "federation.clients=5")
    with pytest.raises(ConfigError, match="leaves none of the 3 clients benign"):
        by_folder(prepare, sites, "attack.attackers=3")
    with pytest.raises(ConfigError, match="leaves client north with 2 classes"):
        by_folder(prepare, sites, "task.ways=3")
    with pytest.raises(DataError, match="needs CLIENT/CLASS"):
        by_folder(prepare, sites / "east")
    write_classes(sites, ["test/x", "test/y"])
    assert by_folder(prepare, sites)[1].test == ["x", "y"]
    write_classes(sites, ["test/common"])
    with pytest.raises(DataError, match="a client has common"):
        by_folder(prepare, sites)
    write_classes(sites, ["west/lone"], 1)
    with pytest.raises(DataError, match="west/lone has 1"):
        by_folder(prepare, sites)


def test_shards_give_each_client_a_few_classes_and_each_image_to_one_client():
    split = split_up(numbered_set([60] * 25), clients=12, shards=5, **SHARDS)
    held = [np.concatenate([*client.classes, *client.heldout]) for client in split.clients]
    assert all(len(set(classes_in(client.classes))) == 5 for client in split.clients)
    assert {len(each) for each in held} == {5 * 15}  # 15 classes, each cut for 4 of 60 places
    assert len(np.unique(np.concatenate(held), axis=0)) == 15 * 60


@pytest.mark.parametrize(
    ("clients", "shards", "cause"),
    [(3, 16, "exceeds the 15 classes"), (200, 5, "cannot cut the 60 images")],
)
def test_shards_that_cannot_be_cut_are_refused(clients, shards, cause):
    with pytest.raises(ConfigError, match=cause):
        split_up(numbered_set([60] * 25), clients=clients, shards=shards, **SHARDS)


def test_the_attacks_classes_are_dealt_in_pieces_of_the_usual_size():
    split = split_up(numbered_set([60] * 25), clients=12, shards=5, deal_reserved=True, **SHARDS)
    pieces = [piece for client in split.clients for piece in client.reserved]
    benign = [each.benign for each in (*split.targets, *split.backdoor)]
    assert sorted(np.concatenate(pieces).tolist()) == sorted(np.concatenate(benign).tolist())
    assert {len(piece) for piece in pieces} == {15}
    assert max(len(client.reserved) for client in split.clients) == 1
    assert not split.clients[-1].reserved
    for client in split.clients:
        named = [f"{n:03}" for n in classes_in(client.training)]
        assert [split.names[label][-3:] for label in client.labels] == named


@pytest.mark.parametrize("dealt", [False, True])
def test_contamination_swaps_images_and_adds_none(dealt):
    split = split_up(numbered_set([60] * 25), clients=12, shards=5, deal_reserved=dealt, **SHARDS)
    dirty = contaminated(split, lambda images: np.full_like(images, 255), 2)
    held = [classes_in(c.reserved).count(split.targets[0].benign[0, 0, 0]) for c in split.clients]
    for before, after, pieces in zip(split.clients, dirty.clients, held, strict=True):
        assert list(map(len, after.training)) == list(map(len, before.training))
        assert (np.concatenate(after.training)[:, 0, 0] == 255).sum() == 2 * pieces
    assert sum(held) == (2 if dealt else 11)


def test_generated_clients_are_contaminated_too(split):
    generated = Alphabets.drawn(DataSettings(), len(split.clients), 3).given_to(split)
    dirty = contaminated(generated, lambda images: np.full_like(images, 255), 2)
    target, *others = dirty.clients[0].reserved
    assert (target[:2] == 255).all()
    assert np.array_equal(target[2:], split.targets[0].benign[2:])
    assert all(map(np.array_equal, others, split.clients[0].reserved[1:]))
