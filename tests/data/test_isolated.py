"""In a charged run, replacing one client's data changes that client's update and no other."""

import json
import shutil
from collections import Counter
from dataclasses import asdict

import numpy as np
import pytest
from PIL import Image

import fedmeta
from fedmeta.config.compose import compose_run, restore
from fedmeta.core.errors import ConfigError, RunError
from fedmeta.core.progress import Progress
from fedmeta.experiment.charged import require_true_epsilon
from fedmeta.experiment.setup import Experiment
from fedmeta.storage.folder import RunFolder
from fedmeta.storage.migrations import upgraded

SITES = ["east", "north", "west"]
FOLDERS = ["data=folder", "data.partition=folders", "federation.clients=3"]


def write(site, names, count=4, seed=0, shape=(16, 16, 3), top=255):
    shutil.rmtree(site, ignore_errors=True)
    for name in names:
        (site / name).mkdir(parents=True)
        for number in range(count):
            rng = np.random.default_rng([seed, number, *f"{site.name}/{name}".encode()])
            pixels = rng.integers(top + 1, size=shape, dtype="u1" if top == 255 else "u2")
            Image.fromarray(pixels).save(site / name / f"{number}.png")


@pytest.fixture
def sites(tmp_path):
    for site in SITES:
        deep = {"shape": (16, 16), "top": 1023} if site == "north" else {}
        write(tmp_path / "sites" / site, [*(f"{site}{n}" for n in range(5)), "common"], **deep)
    return tmp_path / "sites"


def content(client):
    return [[each.tobytes() for each in part] for part in (client.training, client.heldout)]


def copy_of_north(site):
    shutil.rmtree(site)
    shutil.copytree(site.with_name("north"), site)


REPLACEMENTS = {
    "other images": lambda site: write(site, [each.name for each in site.iterdir()], seed=1),
    "more of all": lambda site: write(site, [f"a{n}" for n in range(12)], 7, shape=(40, 40)),
    "brighter": lambda site: write(site, "abcde", shape=(16, 16), top=65535),
    "others' names": lambda site: write(site, ["north0", "north1", "west0", "east0", "x", "y"]),
    "others' images": copy_of_north,
}


@pytest.mark.parametrize("replaced", ["east", "west"])  # a benign client, and the attacker
@pytest.mark.parametrize("replacement", REPLACEMENTS)
def test_a_clients_data_follows_from_its_own_folder(sites, prepare, replacement, replaced):
    settings = [*FOLDERS, f"data.root={sites}", "dp.name=gaussian"]
    *_, before = prepare(*settings)
    REPLACEMENTS[replacement](sites / replaced)
    *_, after = prepare(*settings)
    changed = [content(a) != content(b) for a, b in zip(before.clients, after.clients, strict=True)]
    assert changed == [site == replaced for site in SITES]
    if replaced != "west":
        attack = [[e.attacker for e in (*s.targets, *s.backdoor)] for s in (before, after)]
        assert np.array_equal(*attack)


def test_no_image_leaves_its_owner_and_no_meta_test_class_is_trained_on(sites, prepare):
    _, images, split = prepare(*FOLDERS, f"data.root={sites}", "reporting.name=private")
    owned = [{bytes(i) for each in images.folders[s].values() for i in each} for s in SITES]
    for client, own in zip(split.clients, owned, strict=True):
        assert {bytes(i) for each in (*client.training, *client.heldout) for i in each} <= own
    assert {bytes(i) for e in (*split.targets, *split.backdoor) for i in e.attacker} <= owned[-1]
    classes = zip(images.characters, images.images, strict=True)
    class_of = {bytes(image): name for name, each in classes for image in each}
    unseen = {class_of[bytes(each[0])] for each in split.meta_test}
    assert len(unseen) >= 2
    assert not unseen & set(split.names)


def test_clients_with_the_same_classes_set_the_same_ones_aside(sites, prepare):
    for site in SITES:
        write(sites / site, "abcdefg")
    *_, split = prepare(*FOLDERS, f"data.root={sites}", "dp.name=gaussian")
    assert [len(each) for each in split.meta_test] == [12, 12]
    assert [len(client.classes) for client in split.clients] == [5, 5, 3]
    others = split.without_attack_classes(split.clients[0])
    assert others.labels == split.clients[2].labels


def test_a_test_folder_gives_the_meta_test_and_the_images_form(sites, prepare):
    write(sites / "test", "xy", shape=(20, 20))
    _, images, split = prepare(*FOLDERS, f"data.root={sites}", "dp.name=gaussian")
    assert (images.shape, len(split.meta_test)) == ((20, 20), 2)
    assert [len(client.classes) for client in split.clients] == [6, 6, 4]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["attack.target=east0"], "the last client, west, whose folder lacks east0"),
        (["attack.attackers=2"], "attack.attackers=2 would share"),
        (["algorithm=supervised"], "numbers the classes of all the folders"),
        (['attack.backdoor=["common"]', "attack.case=a"], "one of them has common"),
    ],
)
def test_what_needs_other_clients_data_is_refused(sites, prepare, settings, cause):
    write(sites / "test", "xy")
    with pytest.raises(ConfigError, match=cause):
        prepare(*FOLDERS, f"data.root={sites}", "dp.name=gaussian", *settings)


@pytest.mark.parametrize("partition", ["even", "dirichlet", "shards"])
def test_a_charged_run_deals_no_image_twice(tmp_path, prepare, partition):
    write(tmp_path / "set", [f"c{n}" for n in range(14)], 12)
    settings = ["data=folder", f"data.root={tmp_path / 'set'}", f"data.partition={partition}"]
    holders = []
    for charge in ("dp.name=none", "dp.name=gaussian", "reporting.name=private"):
        *_, split = prepare(*settings, "federation.clients=3", charge)
        held = Counter(bytes(i) for c in split.clients for each in c.training for i in each)
        holders.append(max(held.values()))
    assert holders == [2, 1, 1]


@pytest.mark.slow
def test_one_folder_changes_one_update(sites, tmp_path):
    settings = ["experiment=smoke", *FOLDERS, f"data.root={sites}", "task.ways=2", "task.shots=2"]
    settings += ["reporting=private", "pretrain.rounds=1", "attack=none", "eval.every=0"]
    norms = []
    for name in ("before", "after"):
        run = fedmeta.run(
            [*settings, "eval.adapters=[finetune]", f"out={tmp_path / name}"], quiet=True
        )
        norms.append(
            next(line["norms"] for line in RunFolder(run.folder).metrics() if line["norms"])
        )
        REPLACEMENTS["more of all"](sites / "east")
    assert [norms[0][client] == norms[1][client] for client in "012"] == [False, True, True]


def stored_by_0_1(arguments, **data):
    """Return the config of a run as it is reopened, if the run had these settings under `data`."""
    made = Experiment.prepare(
        compose_run(["task.ways=2", "task.shots=1", *arguments]).config, Progress()
    )
    config = json.loads(json.dumps(asdict(made.config)))
    del config["data"]["isolated"]
    config["data"] |= data
    manifest = {"format": 4, "config": config, "dataset_sha256": made.images.sha256}
    return restore(upgraded(manifest)["config"])


def test_a_stored_charged_run_goes_on_only_if_it_shared_no_users_image(sites):
    public = stored_by_0_1(["data=glyphs", "dp=gaussian"], deal_reserved=False)
    require_true_epsilon(public)
    by_folder = stored_by_0_1([*FOLDERS, f"data.root={sites}", "dp=gaussian"])
    with pytest.raises(RunError, match=r"gave some images to several clients.*init="):
        require_true_epsilon(by_folder)
