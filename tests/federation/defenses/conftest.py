import numpy as np
import pytest

from fedmeta.config.sections import DefenseConfig
from fedmeta.federation.defenses.base import DEFENSES, Updates


@pytest.fixture(scope="session")
def updates_of():
    """Make a round of `rows`. `server` is the server's update."""

    def updates_of(rows, server=None, seed=0, **changed):
        changes = np.array(rows, np.float32)
        changes.flags.writeable = False
        n, size = changes.shape
        given = {
            "clients": range(n),
            "examples": [1] * n,
            "weights": np.zeros(size, np.float32),
            "round_number": 1,
            "rng": np.random.default_rng(seed),
            "memory": {},
            "server_update": lambda: np.array(
                np.ones(size) if server is None else server, np.float32
            ),
        }
        return Updates(changes=changes, **(given | changed))

    return updates_of


@pytest.fixture(scope="session")
def rule():
    return lambda name, **settings: DEFENSES.build(DefenseConfig(name=name, **settings))


@pytest.fixture(scope="session")
def decide(rule, updates_of):
    """Apply a rule to `rows`. Keywords are its settings, or else describe the round."""

    def decide(name, rows, **given):
        settings = {key: given.pop(key) for key in list(given) if hasattr(DefenseConfig, key)}
        return rule(name, **settings).aggregate(updates_of(rows, **given))

    return decide
