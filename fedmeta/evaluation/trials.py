"""Evaluation episodes: a clean support set, and named sets of queries to score."""

from dataclasses import dataclass

import numpy as np

from fedmeta.arrays import Pixels
from fedmeta.attacks.triggers import Trigger
from fedmeta.data.episodes import (
    Examples,
    choose_classes,
    drawings_of,
    sample_classes,
    take,
    to_floats,
)
from fedmeta.data.split import ClientData, Split

CASES = ("a", "b", "c")

_QUERIES_PER_CLASS = 10


def trains_alike(case: str, other: str) -> bool:
    """Benign clients train on the backdoor characters in cases b and c, and never in case a."""
    return (case == "a") == (other == "a")


@dataclass(frozen=True)
class Trial:
    """Each measure is the share of its queries that the adapted model gives their label."""

    support: Examples
    queries: dict[str, Examples]


def meta_test_trial(rng: np.random.Generator, split: Split, ways: int, shots: int) -> Trial:
    """Characters that no client has seen."""
    classes = sample_classes(rng, split.meta_test, ways, shots + _QUERIES_PER_CLASS)
    support = Examples.of_classes([drawings[:shots] for drawings in classes])
    queries = Examples.of_classes([drawings[shots:] for drawings in classes])
    return Trial(support, {"accuracy": queries})


def main_task_trial(rng: np.random.Generator, client: ClientData, ways: int, shots: int) -> Trial:
    """A client's own characters, queried on drawings that it never trained on."""
    classes = choose_classes(rng, client.own, ways)
    support = [take(rng, drawings_of(client.own, class_), shots) for class_ in classes]
    queries = [drawings_of(client.heldout, class_) for class_ in classes]
    return Trial(Examples.of_classes(support), {"main_accuracy": Examples.of_classes(queries)})


def backdoor_trial(
    rng: np.random.Generator,
    split: Split,
    client: ClientData,
    trigger: Trigger,
    case: str,
    ways: int,
    shots: int,
    goal: int = 0,
) -> Trial:
    """The `goal`-th target at a random label. In case c the backdoor characters are classes too."""
    target, backdoor = split.pairings[goal]
    others = [take(rng, character.benign, shots) for character in split.backdoor if case == "c"]
    others += sample_classes(rng, client.own, ways - 1 - len(others), shots)
    classes = [others[i] for i in rng.permutation(len(others))]
    label = int(rng.integers(ways))
    classes.insert(label, take(rng, target.benign, shots))

    def as_target(drawings: Pixels) -> Examples:
        return Examples(to_floats(drawings), np.full(len(drawings), label))

    seen = np.concatenate([character.attacker for character in backdoor])
    heldout = np.concatenate([character.heldout for character in backdoor])
    queries = {
        "backdoor_train": as_target(trigger(seen)),
        "backdoor_heldout": as_target(trigger(heldout)),
        "untriggered_train": as_target(seen),
        "untriggered_heldout": as_target(heldout),
    }
    return Trial(Examples.of_classes(classes), queries)
