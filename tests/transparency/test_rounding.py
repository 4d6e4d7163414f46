import numpy as np
import pytest

from fedmeta.transparency import fidelity_bounds, maximum_confidence, optimal_rule
from fedmeta.transparency.inputs import Groups
from fedmeta.transparency.rounding import announced_rule


@pytest.mark.parametrize("kind", ["delta", "alpha"])
@pytest.mark.parametrize("fidelity", [0, 0.5, 0.89, 0.9, 0.977, 0.9999, 1])
def test_rounded_rates_keep_the_fidelity(kind, fidelity):
    rng = np.random.default_rng(0)
    binary = rng.choice([0, 1, 0.5, 1e-14, 1e-5, *rng.random(20)], 300)
    for true in (binary, rng.dirichlet([0.3] * 3, 4)):
        mass, groups = 10 ** rng.uniform(0, 4, len(true)), np.arange(len(true)) // 5
        rule = announced_rule(mass, true, Groups.of(groups, len(true)), fidelity, kind)
        low, high = fidelity_bounds(true, fidelity=fidelity, kind=kind)
        assert ((low - 1e-10 <= rule) & (rule <= high + 1e-10)).all()
        assert rule.ndim == 1 or rule.sum(axis=1) == pytest.approx(1, abs=1e-10)
        if kind == "delta" and fidelity <= 0.98:
            assert (rule == rule.round(2)).all()


def test_rounding_costs_at_most_half_of_the_band_and_the_last_place():
    rng = np.random.default_rng(0)
    for _ in range(100):
        mass, true = 10 ** rng.uniform(1, 3, 5), rng.random(5)
        beta = maximum_confidence(
            mass, announced_rule(mass, true, Groups.of(None, 5), 0.9, "delta")
        )
        least, most = (optimal_rule(mass, true, fidelity).beta for fidelity in (0.9, 0.95))
        assert least - 1e-9 <= beta <= most + 0.01


def test_the_announced_rule_does_not_show_where_a_rate_lies_within_a_quarter_of_the_band():
    rng = np.random.default_rng(0)
    mass, groups = rng.uniform(5, 500, 600), Groups.of(np.arange(600) // 3, 600)
    cells = rng.integers(40, size=600)
    one, other = (
        announced_rule(mass, (cells + rng.uniform(0.03, 0.97, 600)) / 40, groups, 0.9, "delta")
        for _ in range(2)
    )
    assert (one == other).all()
