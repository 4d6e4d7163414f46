import numpy as np
import pytest

from fedmeta.adapters.guard import GuardedAdapter
from fedmeta.adapters.local import Local


@pytest.fixture(scope="session")
def few(split):
    return split.clients[0].classes[:12]


@pytest.fixture(scope="session")
def prepare(engine, few):
    """Return the flat weights that an adapter prepares from the shared ones."""

    def prepare(adapter, weights, classes=few, engine=engine, seed=5, cache=None):
        cache = {} if cache is None else cache
        local = Local(engine, classes, np.random.default_rng(seed), _cache=cache)
        guarded = GuardedAdapter.of(adapter)
        return guarded.start(engine.model, guarded.prepare(weights, local)).weights

    return prepare


@pytest.fixture
def local(engine, few):
    return Local(engine, few, np.random.default_rng(5))
