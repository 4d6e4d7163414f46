"""Densities, the Gaussian process and the SVM: against exact fits, and against neighbours."""

import math
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF
from sklearn.metrics import get_scorer
from sklearn.neighbors import KernelDensity

from fedmeta import release
from fedmeta.release.models import kernels
from fedmeta.release.models.densities import plan_density, plan_histogram
from fedmeta.release.models.features import Features
from fedmeta.release.models.inputs import Box

RNG = np.random.default_rng(0)
X, NEW = RNG.uniform(-1, 1, (120, 2)), RNG.uniform(-1, 1, (50, 2))
Y = np.clip(0.6 * np.sin(3 * X[:, 0]) * X[:, 1] + RNG.normal(0, 0.25, 120), -1, 1)
SHARP = {"epsilon": 1e30, "delta": 1e-5, "bounds_X": (-1, 1), "bandwidth": 0.5}
PRICED = SHARP | {"epsilon": 1}
KERNEL = RBF(0.5, "fixed")


def dual(matrix, y, bounds):
    found = optimize.minimize(
        lambda a: (a @ matrix @ a / 2 - a @ y, matrix @ a - y),
        np.zeros(len(y)),
        jac=True,
        bounds=bounds,
        tol=1e-14,
    )
    return KERNEL(NEW, X) @ found.x


@given(st.lists(st.floats(0.05, 50), min_size=1, max_size=3))
def test_features_have_norm_1_and_give_the_kernel(bandwidth):
    count = len(bandwidth)
    features = Features(Box.of("bounds", (-1, 1), count), bandwidth, 2048)
    points = np.r_[
        np.random.default_rng(0).uniform(-1, 1, (40, count)), [[-1] * count, [1] * count]
    ]
    products = features(points) @ features(points).T
    assert np.diag(products) == pytest.approx(1, abs=1e-12)
    assert abs(products - RBF(bandwidth)(points)).max() < (1e-4 if features.on_grid else 0.08)
    assert features.on_grid or count > 1


@pytest.mark.parametrize("delta", [0, 1e-5])
def test_the_density_is_scikit_learns_and_0_past_the_bounds(delta):
    model = release.PrivateKernelDensity(**SHARP | {"delta": delta}).fit(X)
    exact = np.exp(KernelDensity(bandwidth=0.5).fit(X).score_samples(NEW))
    assert model.predict(NEW) == pytest.approx(exact, abs=1e-4)
    assert model.predict([[0, 1.1]]) == 0


def test_the_histogram_has_numpys_density_and_is_uniform_if_all_counts_are_0():
    values, points = [0.3, 0.3, 0.35, 0.95, 7, -1], np.arange(0.05, 1, 0.1)
    model = release.PrivateHistogram(epsilon=1e12, bounds_X=(0, 1), bins=10).fit(values)
    expected = np.histogram(np.clip(values, 0, 1), np.arange(11) / 10, density=True)[0]
    assert model.predict(points) == pytest.approx(expected, abs=1e-6)
    empty = plan_histogram([np.nan], epsilon=1, bounds_X=(0, 2), bins=4).unprotected()
    assert empty.predict(points) == pytest.approx(0.5)


@pytest.mark.parametrize("method", kernels.GP_METHODS)
def test_the_gaussian_process_is_the_exact_kernels(method):
    model = release.PrivateGaussianProcess(**SHARP, bounds_y=(-1, 1), method=method, alpha=0.5)
    if method == "huber":
        exact = dual(KERNEL(X) + 0.5 * np.eye(120), Y, [(-0.3 / 0.5, 0.3 / 0.5)] * 120)
    else:
        exact = GaussianProcessRegressor(KERNEL, alpha=0.5).fit(X, Y).predict(NEW)
    assert model.fit(X, Y).predict(NEW) == pytest.approx(exact, abs=1e-3)


def test_the_svm_is_the_exact_duals_and_keeps_its_labels():
    signs, labels = np.sign(Y), np.where(Y > 0, "good", "bad")
    exact = dual(KERNEL(X), signs, np.sort(np.outer(signs, [0, 0.5])))
    model = release.PrivateSVM(**SHARP, C=0.5, classes=("bad", "good")).fit(X, labels)
    assert model.decision_function(NEW) == pytest.approx(exact, abs=0.01)
    assert (model.predict(NEW) == np.where(exact > 0, "good", "bad")).mean() > 0.95


def test_the_order_of_the_classes_does_not_turn_a_score_round():
    labels = np.where(X[:, 0] > 0, "good", "bad")
    model = release.PrivateSVM(**SHARP, classes=("good", "bad")).fit(X, labels)
    assert list(model.classes_) == ["bad", "good"]
    assert get_scorer("roc_auc")(model, X, labels) > 0.99


def planned(name, rows, y, **changes):
    settings = PRICED | changes
    if name == "density":
        return plan_density(rows, **settings)
    if name == "svm":
        return kernels.plan_svm(rows, np.sign(y), classes=[0, 1], **{"C": 0.1} | settings)
    return kernels.plan_gaussian_process(rows, y, bounds_y=(-1, 1), method=name, **settings)


@pytest.mark.parametrize(
    ("name", "changes", "reached"),
    [
        ("density", {}, 0.99),
        ("density", {"delta": 0}, 0.5),
        ("svm", {}, 0.9),
        ("huber", {"alpha": 10}, 0.9),
        ("mean", {"alpha": 10}, 0.5),
        ("mean", {"alpha": 0.5}, 0.2),
        ("mean-labels-only", {"alpha": 10}, 0.8),
        ("mean-labels-only", {"alpha": 1}, 0.9),
    ],
)
def test_no_neighbour_passes_the_sensitivity_and_some_come_close(name, changes, reached):
    rng, ratios = np.random.default_rng(1), []
    box = Box.of("bounds", (-1, 1), 1)
    amplitudes = Features(box, 0.5, changes.get("frequencies", 256)).amplitudes
    for trial in range(40):
        rows, y = rng.uniform(-1, 1, (1 + trial % 4, 1)), rng.choice([-1.0, 1.0], 1 + trial % 4)
        other_rows, other_y = rows.copy(), np.r_[-y[0], y[1:]]
        if trial % 7 == 6 and name != "mean-labels-only":
            other_y[0] = np.nan
        if trial % 3 and name != "mean-labels-only":
            other_rows[0] = np.nan if trial % 5 == 4 else -np.sign(rows[0])
        one, two = planned(name, rows, y, **changes), planned(name, other_rows, other_y, **changes)
        # A density's statistics are sums of features, and the other models' are their weights.
        unit = 1 / (len(rows) * 0.5 * math.sqrt(math.tau)) if name == "density" else 1 / amplitudes
        gap = np.linalg.norm((one.exact() - two.exact()) * unit, 1 if "delta" in changes else 2)
        ratios.append(gap / one.blank.settings["sensitivity"])
    assert reached < max(ratios) <= kernels.SLACK


@pytest.mark.parametrize(("frequencies", "bandwidth", "reached"), [(7, 0.5, 0.6046), (1, 0.02, 1)])
def test_random_features_can_need_their_larger_sensitivity(frequencies, bandwidth, reached):
    """Rows t apart have features √(2 - 2·mean cos wt) apart, which is at most 2.

    How near they come depends on the frequencies w. Past √2, the exact kernel's bound would fail.
    """
    plan = partial(planned, "density", y=None, frequencies=frequencies, bandwidth=bandwidth)
    first, distances = plan([-1]), np.linspace(0, 2, 20_001)
    kernel = np.cos(np.outer(distances, first.blank.frequencies)).mean(axis=1)
    worst = plan([distances[kernel.argmin()] - 1])
    ratio = np.linalg.norm(first.exact() - worst.exact()) / 2
    peak = 1 / (bandwidth * math.sqrt(math.tau))
    assert first.blank.settings["sensitivity"] == pytest.approx(2 * peak)
    assert np.linalg.norm(first.exact() - plan([np.nan]).exact()) == pytest.approx(2)
    assert ratio == pytest.approx(math.sqrt((1 - kernel.min()) / 2))
    assert ratio == pytest.approx(reached, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "changes", "deviation"),
    [
        ("huber", {"alpha": 100}, 3.7306 * 0.6 / 100),
        ("svm", {"calibration": "hall"}, 4.940865 * 0.2),
    ],
)
def test_real_noise_is_a_path_of_the_models_kernel_of_the_right_size(name, changes, deviation):
    plan = planned(name, X, Y, **changes)
    features = Features(plan.blank.box, 0.5, 256)
    assert plan.blank.margin == pytest.approx(1.96 * deviation, rel=2e-3)
    # Independent normal weights on these features have the covariance φ·φ, which is the kernel.
    noise = np.array([plan.noisy() - plan.exact() for _ in range(30)]) / features.amplitudes
    assert noise.size > 4000
    assert noise.std() == pytest.approx(deviation, rel=0.07)  # six standard errors


def test_a_density_and_a_histogram_have_real_noise_of_the_right_size():
    plan = plan_density(X, **PRICED)
    noise = np.array([plan.noisy() - plan.exact() for _ in range(30)])
    assert noise.std() == pytest.approx(3.7306 * math.sqrt(2), rel=0.07)
    plan = plan_density(X, **PRICED | {"delta": 0})
    scale = plan.blank.settings["sensitivity"] * 120 * math.tau * 0.25
    noise = np.array([plan.noisy() - plan.exact() for _ in range(12)])
    assert abs(noise).mean() == pytest.approx(scale, rel=0.15)
    plan = plan_histogram(np.arange(10**5) % 1000, epsilon=1, bounds_X=(0, 1000), bins=1000)
    assert abs(plan.noisy()[:-1] - 100).mean() == pytest.approx(2, rel=0.2)


def test_repeated_queries_come_from_one_sample_path():
    model = release.PrivateSVM(**PRICED, C=1).fit(X, Y > 0)
    scores = model.decision_function(NEW)
    singly = [model.decision_function([row])[0] for row in NEW[::-1]]
    assert singly == pytest.approx(scores[::-1], abs=1e-9)
    # Nor can nearby queries be averaged. The noise's deviation is 7.
    assert model.decision_function(NEW + 1e-7) == pytest.approx(scores, abs=1e-3)
    assert abs(model.fit(X, Y > 0).decision_function(NEW) - scores).max() > 0.5


def test_each_model_states_what_it_protects():
    gp = partial(release.PrivateGaussianProcess, **PRICED, bounds_y=(-1, 1))
    assert "each whole row, with ε = 1, δ = 1e-05" in gp().fit(X, Y).model_.guarantee
    assert "Only the labels" in gp(method="mean-labels-only").fit(X, Y).model_.guarantee


@pytest.mark.parametrize(
    ("settings", "labels", "message"),
    [
        ({"delta": 0}, Y > 0, "delta must be above 0"),
        ({"bandwidth": 0}, Y > 0, "bandwidth must be"),
        ({"bandwidth": [1, 2, 3]}, Y > 0, "each of the 2 columns"),
        ({"frequencies": 5000}, Y > 0, "from 1 to 2,048"),
        ({"C": -1}, Y > 0, "C must be"),
        ({"calibration": "hall", "epsilon": 2}, Y > 0, "up to 1"),
        ({"classes": (1, 1)}, Y > 0, "two different"),
        ({}, np.sign(Y), "Name its two labels"),
    ],
)
def test_bad_settings_are_named(settings, labels, message):
    with pytest.raises(ValueError, match=message):
        release.PrivateSVM(**PRICED | settings).fit(X, labels)


def test_too_many_rows_are_refused_before_any_work():
    model = release.PrivateSVM(**PRICED, frequencies=2048)
    with pytest.raises(ValueError, match="lower frequencies to 1,917"):
        model.fit(np.zeros((70_000, 4)), np.zeros(70_000))


def test_wine_alcohol_has_the_reference_density(real_data):
    files = [real_data / "tables" / f"winequality-{colour}.csv" for colour in ("red", "white")]
    if not files[0].exists():
        pytest.skip("FEDMETA_DATA has no tables/winequality-red.csv")
    alcohol = np.concatenate([np.loadtxt(f, delimiter=";", skiprows=1, usecols=10) for f in files])
    plan = plan_density(alcohol, epsilon=1, delta=1e-5, bounds_X=(8, 15), bandwidth=0.3)
    assert plan.unprotected().predict([10]) == pytest.approx(0.29360, abs=1e-5)
    assert plan.blank.settings["sensitivity"] == pytest.approx(2.8946e-4, abs=1e-8)
