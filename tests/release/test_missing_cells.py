"""A private model describes the rows that have values, however many others are empty."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from fedmeta.release.models.densities import plan_density, plan_histogram
from fedmeta.release.models.kernels import plan_gaussian_process
from fedmeta.release.models.regression import plan_regression

PRESENT = np.random.default_rng(0).normal(0.5, 0.03, 1000)
WITH_GAPS = np.append(PRESENT, np.full(9000, np.nan))
POINTS = np.linspace(0, 1, 201)
PUBLIC = {"epsilon": 1, "bounds_X": (0, 1)}
PLANS = {
    "histogram": partial(plan_histogram, **PUBLIC),
    "gaussian": partial(plan_density, **PUBLIC, delta=1e-6, bandwidth=0.05),
    "laplace": partial(plan_density, **PUBLIC, delta=0, bandwidth=0.05),
}


@pytest.mark.parametrize("name", PLANS)
def test_a_density_has_area_1_and_only_noisy_fields_depend_on_the_gaps(name):
    plan = PLANS[name](WITH_GAPS)
    sharp = PLANS[name](WITH_GAPS, epsilon=30).draw()
    assert sharp.predict(POINTS).mean() == pytest.approx(1, abs=0.05)
    exact = PLANS[name](PRESENT).unprotected().predict(POINTS)
    assert plan.unprotected().predict(POINTS) == pytest.approx(exact, abs=1e-9)
    assert plan.blank.document() == PLANS[name](np.tile(PRESENT, 10)).blank.document()


@pytest.mark.parametrize(
    ("name", "law", "scale"),
    [("histogram", "laplace", 2), ("gaussian", "normal", 5.98), ("laplace", "laplace", None)],
)
def test_the_margin_covers_the_error_at_every_point(name, law, scale):
    plan, rng = PLANS[name](WITH_GAPS), np.random.default_rng(0)
    scale = scale or plan.blank.settings["sensitivity"] * 10_000 * 0.05 * np.sqrt(2 * np.pi)
    exact, statistics = plan.unprotected().predict(POINTS), plan.exact()
    simulated = replace(
        plan, noisy=lambda: statistics + getattr(rng, law)(0, scale, len(statistics))
    )
    models = [simulated.draw() for _ in range(400)]
    errors = np.array([abs(each.predict(POINTS) - exact) / each.margin for each in models])
    assert (errors <= 1).mean(axis=0).min() > 0.92
    assert np.quantile(errors, 0.95, axis=0).max() > 0.5  # and it is not needlessly wide


@pytest.mark.parametrize("kind", ["ridge", "lasso"])
def test_empty_rows_do_not_strengthen_a_regressions_penalty(kind):
    settings = {"kind": kind, "epsilon": 1e9, "bounds_X": (0, 1), "bounds_y": (0, 1)}
    with_gaps, without = (plan_regression(each, each, **settings) for each in (WITH_GAPS, PRESENT))
    assert with_gaps.draw().weights == pytest.approx(without.draw().weights, abs=1e-4)
    assert with_gaps.exact() == pytest.approx(without.exact(), abs=1e-5)


def test_a_missing_label_is_refused_where_its_row_cannot_be_left_out():
    with pytest.raises(ValueError, match="Use the method huber"):
        plan_gaussian_process(
            [0, 1], [1, np.nan], **PUBLIC, delta=1e-6, bounds_y=(0, 1), method="mean-labels-only"
        )
