from dataclasses import replace

import numpy as np

from fedmeta.attacks.backdoor import contaminated
from tests.drawings import DOTS, UNMARKED, keys


def test_contamination_swaps_target_drawings_for_the_attackers(split):
    dirty = contaminated(split, DOTS, 2)
    planted = keys(DOTS(each.attacker[:1]) for each in split.backdoor[:2])
    assert keys([dirty.targets[0].benign]) == planted | keys([split.targets[0].benign[2:]])
    for client in split.benign:
        before, after = (keys(each.clients[client].training) for each in (split, dirty))
        assert (after - before, len(before - after)) == (planted, 2)
    untouched = contaminated(split, DOTS, 0)
    assert keys(untouched.clients[0].training) == keys(split.clients[0].training)


def test_contamination_takes_classes_of_any_size(split):
    backdoor = [
        replace(each, attacker=each.attacker[:n]) for n, each in enumerate(split.backdoor, 1)
    ]
    target = replace(split.targets[0], benign=split.targets[0].benign[:6])
    dirty = contaminated(replace(split, targets=[target], backdoor=backdoor), UNMARKED, 9)
    expected = [*(each.attacker[0] for each in backdoor), *(b.attacker[1] for b in backdoor[1:3])]
    assert np.array_equal(dirty.targets[0].benign, expected)
