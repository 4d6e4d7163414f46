import numpy as np
import pytest

from fedmeta.federation.defenses.bound import Bound
from fedmeta.models.conv4 import Conv4

PARAMETERS = Conv4(5).parameters


@pytest.mark.parametrize("counts", [[4550, 4500, 900], [4550, 4000]])
def test_an_ordinary_round_gives_the_plain_average_to_the_bit(federate, site, counts):
    changes = np.random.default_rng(0).normal(size=(3, PARAMETERS)).astype(np.float32)
    sites = [site(k, count, changes[k]) for k, count in enumerate(counts)]
    (bounded,), (plain,) = federate(sites, aggregator=Bound()), federate(sites)
    assert np.array_equal(bounded.weights, plain.weights)


@pytest.mark.parametrize(
    ("honest", "examples", "change", "expected"),
    [
        (9, 10, -1000, (9 - 2) / 10),  # cut to twice the median
        (9, 10, -3e38, (9 - 2) / 10),
        (2, 10, -1000, 0),
        (1, 10, -1000, 0),  # cut to the other's length
        (1, 10, 1000, 1),
        (1, 10, -1.3, 0),
        (9, 10**9, -1000, 0),  # it weighs as much as all the others, and pulls no harder
        (2, 10**9, -1, 0),
        (1, 10**9, -1000, 0),
        (2, 10**9, 0, 1 / 2),
        (1, 10, 0, 0),
        (0, 10, 5, 5),  # a lone update has no measure
    ],
)
def test_one_update_never_outweighs_the_rest(federate, site, honest, examples, change, expected):
    sites = [*(site(k, 10, 1) for k in range(honest)), site(honest, examples, change)]
    (outcome,) = federate(sites, aggregator=Bound())
    np.testing.assert_allclose(outcome.weights, expected, atol=1e-6)
