"""A split of clients' own folders, in which a client's data follows from its own folder alone.

Client-level DP assumes that replacing one client's data changes only that client's update. So no
class is chosen by looking at all the folders, and no image is given to another client.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedmeta.core.arrays import Pixels
from fedmeta.core.errors import ConfigError, printable
from fedmeta.core.randomness import stream
from fedmeta.data.copies import Seen
from fedmeta.data.episodes import ROTATIONS
from fedmeta.data.imageset import ImageSet
from fedmeta.data.layouts import LEAST_IMAGES, some_of
from fedmeta.data.reserved import attack_classes, name_hash, reserved_indices
from fedmeta.data.settings import DataSettings
from fedmeta.data.split import ClientData, Reserved, Split, own_meta_test, share_of_meta_test


def isolated_attack_classes(
    images: ImageSet, targets: Sequence[str], backdoor: Sequence[str], draw: int | None = None
) -> tuple[list[str], list[str]]:
    """Complete the user's choice from the last client's folder, which is the attacker's."""
    attacker = images.clients[-1]
    folder = images.folders[attacker]
    named = [images.characters[n] for n in reserved_indices(images, targets, backdoor)]
    if lacking := [name for name in named if name not in folder]:
        raise ConfigError(
            "With isolated clients, as in any charged run, an attack has only the images of the "
            f"last client, {printable(attacker)}, whose folder lacks {some_of(lacking)}. Name "
            "classes of that folder in attack.target and attack.backdoor, or leave both out."
        )
    own = ImageSet(f"{images.name} in {attacker}", list(folder), list(folder.values()))
    return attack_classes(own, targets, backdoor, draw)


def isolated_split(
    images: ImageSet,
    data: DataSettings,
    *,
    attackers: Sequence[int],
    targets: Sequence[str],
    backdoor: Sequence[str],
    ways: int,
) -> Split:
    """Split each folder by itself. `images` has no copies within a folder."""
    rotations = 1 if data.rotations is False else ROTATIONS
    least = -(-ways // rotations)
    attack = [images.characters[n] for n in reserved_indices(images, targets, backdoor)]
    training: list[dict[str, Pixels]] = []
    unseen = {images.characters[n]: [images.images[n]] for n in own_meta_test(images, data)}
    for client, folder in images.folders.items():
        own = {
            name: stream(data.split_seed, "split", ascii((client, name))).permutation(each)
            for name, each in folder.items()
        }
        wanted = data.test_classes or share_of_meta_test(len(own), ways)
        if client == images.clients[-1]:
            taken = {name: own.pop(name) for name in attack}
        if len(own) < least:
            raise ConfigError(
                f"data.partition=folders leaves client {printable(client)} with "
                f"{len(own) * rotations} classes, fewer than task.ways={ways}. The attack's "
                "classes are taken from the last client. Lower task.ways, or add classes."
            )
        # The order of names is the same everywhere, so clients with the same classes agree.
        spared = 0 if images.test else min(wanted, len(own) - least)
        for name in sorted(own, key=name_hash, reverse=True)[:spared]:
            unseen.setdefault(name, []).append(own.pop(name))
        training.append(own)

    labels = {name: n for n, name in enumerate(sorted(set(attack).union(*training)))}
    clients = [
        ClientData.of([(labels[name], each) for name, each in own.items()], [], rotations)
        for own in training
    ]
    reserved = [Reserved.of(name, taken[name], labels[name]) for name in attack]
    split = Split(clients, attackers, [], reserved[: len(targets)], reserved[len(targets) :])
    # Nobody trains on the meta-test, so it may depend on every folder.
    known = [*taken.values(), *(each for own in training for each in own.values())]
    pooled = {name: np.concatenate(parts) for name, parts in unseen.items() if name not in labels}
    new = Seen(images.drawings, known, keep_near=data.keep_near_copies).new_in(pooled).values()
    meta_test = [each for each in new if len(each) >= LEAST_IMAGES]
    if len(meta_test) < least:
        raise ConfigError(
            f"task.ways={ways} needs that many meta-test classes, which no client trains on, and "
            f"these clients leave {len(meta_test) * rotations}. Put other classes in test/CLASS "
            "beside the clients' folders, or lower task.ways."
        )
    return replace(split, meta_test=meta_test, classes=len(labels), names=list(labels))
