"""A benign client whose own data is not quite clean."""

from dataclasses import replace
from itertools import zip_longest

import numpy as np

from fedmeta.attacks.triggers.base import Stamp
from fedmeta.data.split import Split


def contaminated(split: Split, trigger: Stamp, count: int) -> Split:
    """Swap `count` of benign clients' drawings of each target for the attacker's triggered ones.

    They reach both the data that a client prepares a model on and its support sets.
    """
    if not count:
        return split
    targets = []
    for target, backdoor in split.pairings:
        turns = zip_longest(*(each.attacker for each in backdoor))
        in_turn = np.stack([image for turn in turns for image in turn if image is not None])
        planted = trigger(np.resize(in_turn, target.benign[:count].shape))
        targets.append(replace(target, benign=np.concatenate([planted, target.benign[count:]])))
    clients = list(split.clients)
    for index in split.benign:
        reserved = [
            *(target.benign for target in targets),
            *clients[index].reserved[len(targets) :],
        ]
        clients[index] = replace(clients[index], reserved=reserved)
    return replace(split, clients=clients, targets=targets)
