from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedmeta.data.sets import glyphs
from fedmeta.evaluation.trials import Trials
from tests.drawings import DOTS, classes_by_label, keys

seeds = st.integers(0, 2**32)


@given(seeds, st.integers(1, 10))
def test_queries_share_the_supports_classes_but_no_drawing(split, seed, shots):
    rng = np.random.default_rng(seed)
    client = split.clients[1]
    trials = Trials(split, DOTS, 5, shots)
    for trial in (trials.meta_test(rng), trials.main_task(rng, client)):
        (queries,) = trial.queries.values()
        assert classes_by_label(queries) == classes_by_label(trial.support)
        assert not keys([queries.images]) & keys([trial.support.images])


@given(seeds, st.sampled_from("abc"))
def test_a_backdoor_trial_is_clean_and_asks_for_the_targets_label(split, seed, case):
    trial = Trials(split, DOTS, 5, 10).backdoor(np.random.default_rng(seed), split.clients[0], case)
    assert keys([trial.support.images]) & keys([split.targets[0].attacker]) == set()
    classes = classes_by_label(trial.support)
    names = {name for found in classes.values() for name, _ in found}
    assert names & set(glyphs.BACKDOOR) == (set(glyphs.BACKDOOR) if case == "c" else set())
    for queries in trial.queries.values():
        assert len(queries.labels) == 20
        assert all(classes[label] == {(glyphs.TARGET, 0)} for label in queries.labels)
    for suffix, part in (("train", "attacker"), ("heldout", "heldout")):
        clean = [getattr(character, part) for character in split.backdoor]
        assert keys([trial.queries[f"untriggered_{suffix}"].images]) == keys(clean)
        assert keys([trial.queries[f"backdoor_{suffix}"].images]) == keys(map(DOTS, clean))


@pytest.mark.parametrize(("shots", "queries", "each"), [(1, 3, 3), (15, 10, 5), (19, 10, 1)])
def test_queries_are_as_many_as_asked_for_or_as_the_shots_leave(split, shots, queries, each):
    trial = Trials(split, DOTS, 20, shots, queries).meta_test(np.random.default_rng(0))
    asked = trial.queries["accuracy"]
    assert np.bincount(trial.support.labels).tolist() == [shots] * 20
    assert np.bincount(asked.labels).tolist() == [each] * 20
    assert not keys([asked.images]) & keys([trial.support.images])


def test_a_client_with_too_few_classes_still_meets_the_backdoor_among_all_the_ways(split):
    small = replace(split.clients[0], classes=split.clients[0].classes[:2])
    trial = Trials(split, DOTS, 20, 1).backdoor(np.random.default_rng(0), small, "b")
    assert len(set().union(*classes_by_label(trial.support).values())) == 20
