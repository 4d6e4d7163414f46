import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fedmeta.data.episodes import CleanEpisodes, mini_batches
from tests.drawings import classes_by_label, keys

seeds = st.integers(0, 2**32)


@given(seeds, st.integers(2, 20), st.integers(1, 10))
def test_an_episode_has_distinct_classes_and_drawings(split, seed, ways, shots):
    support = CleanEpisodes(split.clients[0].training, ways, shots)(np.random.default_rng(seed))
    classes = classes_by_label(support)
    assert sorted(classes) == list(range(ways))
    assert sum(map(len, classes.values())) == len(set().union(*classes.values())) == ways
    assert len(keys([support.images])) == ways * shots


@given(seeds, st.integers(1, 30), st.integers(0, 20), st.integers(1, 12))
def test_batches_use_every_example_before_repeating_one(seed, examples, steps, size):
    batches = mini_batches(np.random.default_rng(seed), examples, steps, size)
    assert batches.shape == (steps, size)
    for start in range(0, batches.size, examples):
        one_pass = batches.ravel()[start : start + examples]
        assert len(set(one_pass)) == len(one_pass)
