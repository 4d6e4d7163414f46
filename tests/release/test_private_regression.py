"""The linear models: their limits without noise, their noise, and the reference RMSE on wine."""

import itertools
import math
import random
import runpy
from pathlib import Path

import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats
from sklearn.base import clone
from sklearn.linear_model import ElasticNet, LinearRegression, Ridge
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

from fedmeta import release
from fedmeta.privacy import BudgetError, Ledger, samplers
from fedmeta.release.models import regression, solvers

RNG = np.random.default_rng(0)
X = RNG.uniform(-1, 1, (300, 4))
Y = np.clip(X @ [0.4, -0.3, 0, 0.01] + 0.1 + RNG.normal(0, 0.2, 300), -1, 1)
DESIGN = np.column_stack([X, np.ones(300)])
UNIT = {"bounds_X": (-1, 1), "bounds_y": (-1, 1)}


@pytest.fixture
def seeded(monkeypatch):
    """Put repeatable noise in the place of the operating system's."""
    rng = np.random.default_rng(1)

    def add_laplace(values, scale):
        return (np.array(values, dtype=float) + rng.laplace(0, float(scale), len(values))).tolist()

    monkeypatch.setattr(samplers, "add_laplace", add_laplace)
    monkeypatch.setattr(regression, "_SYSTEM", random.Random(1))


@pytest.mark.parametrize(
    ("name", "settings", "oracle"),
    [
        ("PrivateLinearRegression", {}, LinearRegression()),
        ("PrivateRidge", {"penalty": 0.1}, Ridge(alpha=30)),
        ("PrivateLasso", {"penalty": 0.05}, ElasticNet(alpha=0.025, l1_ratio=1, tol=1e-12)),
        # λ₂ = 0.06 and λ₁ = 0.04, so alpha = λ₂ + λ₁/2 and l1_ratio = λ₁/(2·alpha).
        (
            "PrivateElasticNet",
            {"penalty": 0.1, "l1_ratio": 0.4},
            ElasticNet(alpha=0.08, l1_ratio=0.25, tol=1e-12),
        ),
    ],
)
def test_a_huge_epsilon_gives_scikit_learns_fit(name, settings, oracle):
    ours = getattr(release, name)(epsilon=1e12, **UNIT, **settings).fit(X, Y)
    expected = oracle.set_params(fit_intercept=False).fit(DESIGN, Y).coef_
    assert ours.model_.weights == pytest.approx(expected, abs=1e-5)
    assert list(np.array(ours.model_.weights) == 0) == list(expected == 0)


def test_coefficients_are_in_the_columns_units_and_all_is_clipped_to_the_bounds():
    rows = np.array([[10, 0], [20, 1], [30, 0], [999, 1]])
    bounds = {"bounds_X": ([0, 0], [40, 1]), "bounds_y": (5, 90)}
    line = release.PrivateLinearRegression(epsilon=1e15, **bounds).fit(rows, [25, 48, 65, 88])
    assert [*line.coef_, line.intercept_] == pytest.approx([2, 3, 5], abs=1e-3)
    assert line.predict([[15, 1], [-50, 0], [1e300, 7]]) == pytest.approx([38, 5, 88], abs=1e-3)


@given(st.lists(st.floats(-1, 1) | st.sampled_from([-1, 0, 1]), min_size=8, max_size=8))
def test_replacing_a_row_moves_the_coefficients_by_the_sensitivity_at_most(cells):
    def coefficients(row):
        A, b = regression.noisy_moments(np.array([row[:3]]), np.array(row[3:]), 1e300, 16)
        return np.r_[A.ravel(), 2 * b]

    assert np.abs(coefficients(cells[:4]) - coefficients(cells[4:])).sum() <= 16


@pytest.mark.usefixtures("seeded")
def test_the_moments_have_laplace_noise_of_the_right_scales():
    draws = [regression.noisy_moments(np.zeros((5, 2)), np.zeros(5), 0.5, 9) for _ in range(1500)]
    A, b = map(np.array, zip(*draws, strict=True))
    assert (A[:, 0, 1] == A[:, 1, 0]).all()
    for noise, scale in [(A[:, 0, 0], 18), (A[:, 1, 1], 18), (A[:, 0, 1], 9), (b.ravel(), 9)]:
        assert stats.kstest(noise, stats.laplace(scale=scale).cdf).pvalue > 1e-3


@pytest.mark.usefixtures("seeded")
def test_objective_perturbation_has_the_noise_that_its_proof_needs():
    """The gradient at the released minimum gives the noise away, to one who has every row."""
    model, lengths = release.PrivateRidge(epsilon=1, method="objective", **UNIT), []
    for _ in range(400):
        theta, ridge = np.array(model.fit(X, Y).model_.weights), model.model_.settings["damping"]
        lengths.append(
            np.linalg.norm(np.clip(Y - DESIGN @ theta, -0.3, 0.3) @ DESIGN - ridge * theta)
        )
    scale = 2 * 0.3 * math.sqrt(5) / (1 - math.log(1 + 5 / ridge))
    assert stats.kstest(lengths, stats.gamma(5, scale=scale).cdf).pvalue > 1e-3
    assert not model.model_.hardened


@pytest.mark.parametrize("l1", [0, 3, 1e4])
def test_the_solvers_agree_with_general_optimizers(l1):
    tilt = np.array([5.0, -20, 1, 0, 2])

    def minimum(loss, **options):
        def objective(parts):
            theta = parts[:5] - parts[5:]
            return (
                loss(Y - DESIGN @ theta) + theta @ theta + l1 * parts.sum() + tilt @ theta
            ) / 300

        found = optimize.minimize(
            objective, np.zeros(10), bounds=[(0, None)] * 10, tol=1e-14, **options
        )
        return found.x[:5] - found.x[5:]

    def huber(r):
        return np.where(abs(r) <= 0.3, r**2 / 2, 0.3 * abs(r) - 0.045).sum()

    ours = solvers.huber(DESIGN, Y, (-0.3, 0.3), ridge=2, l1=l1, tilt=tilt, tolerance=1e-9)
    assert ours == pytest.approx(minimum(huber), abs=1e-5)
    ball = {"type": "ineq", "fun": lambda parts: 0.04 - np.sum((parts[:5] - parts[5:]) ** 2)}
    ours = solvers.quadratic_in_ball(DESIGN.T @ DESIGN + 2 * np.eye(5), Y @ DESIGN - tilt, l1, 0.2)
    assert ours == pytest.approx(minimum(lambda r: r @ r / 2, constraints=ball), abs=1e-5)


@pytest.mark.parametrize("method", regression.METHODS)
@pytest.mark.parametrize("epsilon", [1e-9, 1, 1e300])
@pytest.mark.parametrize("rows", [1, 50])
def test_any_epsilon_gives_predictions_within_bounds_on_collinear_rows(method, epsilon, rows):
    twins = np.column_stack([X[:rows], X[:rows], np.ones(rows)])
    for kind in (release.PrivateLinearRegression, release.PrivateLasso):
        model = kind(epsilon=epsilon, method=method, **UNIT).fit(twins, Y[:rows])
        assert (np.abs(model.predict(twins)) <= 1).all()


@pytest.mark.parametrize("method", regression.METHODS)
def test_the_lasso_of_one_row_has_its_closed_form(method):
    """All weight goes to the two largest cells, evenly, and leaves a residual of the penalty/2."""
    for row, target in zip(X[:10], Y[:10], strict=True):
        lasso = release.PrivateLasso(epsilon=1e300, method=method, **UNIT)
        weights = lasso.fit([[*row, *row, 1]], [target]).model_.weights
        total = target - math.copysign(0.0005, target)
        assert weights[:8] == [0] * 8
        assert weights[8:] == pytest.approx([total / 2] * 2, abs=1e-5)
        assert sum(weights) == pytest.approx(total, abs=1e-6)


@pytest.mark.parametrize("seed", range(6))
def test_ill_conditioned_lassos_have_the_minimum_that_exact_arithmetic_finds(seed):
    rng = np.random.default_rng(seed)
    half, y = rng.uniform(-1, 1, (1 + seed, 2)), rng.uniform(-1, 1, 1 + seed)
    rows, l1 = np.hstack([half, half + 1e-7 * (seed % 2) * rng.normal(size=half.shape)]), 1e-3
    H, b = rows.T @ rows + 1e-10 * np.eye(4), y @ rows

    def stationary(signs):
        """The minimum with these signs, if it has them and no other entry would leave 0."""
        system = np.where(np.outer(signs, signs), H, np.eye(4))
        with mpmath.workdps(60):
            pulls = [(mpmath.mpf(b[i]) - l1 * sign) * abs(sign) for i, sign in enumerate(signs)]
            theta = np.array(list(mpmath.lu_solve(mpmath.matrix(system), pulls)))
            valid = np.where(signs, theta * signs > 0, abs(H @ theta - b) <= l1)
        return [theta.astype(float)] * bool(valid.all())

    (exact,) = [
        each for signs in itertools.product((-1, 0, 1), repeat=4) for each in stationary(signs)
    ]
    for ours in (
        solvers.quadratic(H, b, l1),
        solvers.quadratic(H, b, l1, start=rng.normal(size=4)),
        solvers.huber(rows, y, (-9, 9), ridge=1e-10, l1=l1, tolerance=1e-13),
    ):
        assert ours == pytest.approx(exact, abs=1e-4)
        assert rows @ ours == pytest.approx(rows @ exact, abs=1e-10)


@pytest.mark.parametrize("l1", [0, 1e-9])
def test_an_ill_conditioned_minimum_stays_in_the_ball_that_the_proof_needs(l1):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        rows = X[:3, :1] + 1e-6 * rng.normal(size=(3, 3))
        H = rows.T @ rows + 3e-10 * np.eye(3)
        theta = solvers.quadratic_in_ball(H, Y[:3] @ rows, l1, 1)
        assert 1 - 1e-6 < np.linalg.norm(theta) < 1 + 1e-15


@pytest.mark.parametrize("method", ["functional", "objective"])
def test_seeding_numpy_and_python_does_not_repeat_the_noise(method):
    def weights():
        np.random.seed(0), random.seed(0)
        return release.PrivateRidge(epsilon=1, method=method, **UNIT).fit(X, Y).model_.weights

    assert weights() != weights()


def test_pipelines_and_clones_work_and_each_fit_is_charged(tmp_path):
    ledger = Ledger.create(tmp_path / "ledger", epsilon=350)
    ridge = release.PrivateRidge(epsilon=100, ledger=ledger, **UNIT)
    pipeline = make_pipeline(FunctionTransformer(np.negative), ridge)
    assert cross_val_score(pipeline, X, Y, cv=3).min() > 0.4
    assert ledger.balance().spent_epsilon == 300
    with pytest.raises(BudgetError):
        clone(ridge).fit(X, Y)


def test_a_grid_search_pays_for_each_fold_and_for_its_last_fit(tmp_path):
    ledger = Ledger.create(tmp_path / "ledger", epsilon=1e6)
    ridge = release.PrivateRidge(epsilon=1000, ledger=ledger, **UNIT)
    search = GridSearchCV(ridge, {"penalty": [10, 0.001]}, cv=2).fit(X.tolist(), Y.tolist())
    assert search.best_params_ == {"penalty": 0.001}
    assert ledger.balance().spent_epsilon == 5000


def test_booleans_sparse_indicators_and_a_column_of_targets_are_taken():
    line, flags = release.PrivateLinearRegression(epsilon=1e15, **UNIT), X[:, :1] > 0
    y = 0.5 * flags + 0.25 * X[:, 1:2]
    mixed = np.hstack([flags.astype(object), X[:, 1:2]])  # what a data frame of both becomes
    assert line.fit(mixed, y).coef_ == pytest.approx([0.5, 0.25], abs=1e-5)
    pipeline = make_pipeline(OneHotEncoder(categories=[[False, True]]), line)
    assert pipeline.fit(flags, 0.5 * flags).predict([[True]]) == pytest.approx(0.5, abs=1e-5)


@pytest.mark.parametrize(
    ("settings", "rows", "targets", "message"),
    [
        ({"epsilon": 0}, X, Y, "epsilon must be"),
        ({"epsilon": math.nan}, X, Y, "epsilon must be"),
        ({"bounds_X": None}, X, Y, "without looking at the data"),
        ({"bounds_X": [(-1, 1)] * 4}, X, Y, "a list with one for each column"),
        ({"bounds_y": (1, 1)}, X, Y, "bounds_y must be"),
        ({"bounds_X": (-1e308, 1e308)}, X, Y, "a finite way"),
        ({"bounds_X": ([0, 0], [1, 1])}, X, Y, "each of the 4 columns"),
        ({"penalty": -1}, X, Y, "penalty must be"),
        ({"method": "output"}, X, Y, "method must be one of"),
        ({}, X[:0], Y[:0], "must not be empty"),
        ({}, X * np.nan, Y, "no NaN"),
        ({}, X, Y * np.nan, "no NaN"),
        ({}, X, Y[1:], "300 rows and y 299"),
        ({}, X, None, "needs a target"),
        ({}, np.zeros((300, 201)), Y, "from 1 to 200"),
    ],
)
def test_bad_input_is_named_and_spends_nothing(tmp_path, settings, rows, targets, message):
    ledger = Ledger.create(tmp_path / "ledger", epsilon=5)
    with pytest.raises(ValueError, match=message):
        release.PrivateRidge(**{"epsilon": 1, "ledger": ledger} | UNIT | settings).fit(
            rows, targets
        )
    assert not ledger.entries()


@pytest.fixture(scope="module")
def bench(real_data):
    if not (real_data / "tables" / "winequality-red.csv").exists():
        pytest.skip("FEDMETA_DATA has no tables/winequality-red.csv")
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "bench_release.py"))
    wine = script["read_wine"](real_data / "tables")[1]

    def rmse(name, draws, **settings):
        model = getattr(release, name)(**script["BOUNDS"], **settings)
        return script["median_score"](model, wine[:, :-1], wine[:, -1], draws)

    return script | {"rmse": rmse}


def test_without_noise_wine_has_the_reference_rmse(bench):
    names = ["PrivateLinearRegression", "PrivateRidge", "PrivateLasso", "PrivateElasticNet"]
    found = [bench["rmse"](name, 1, epsilon=1e12) for name in names]
    assert found == pytest.approx([0.7062, 0.7063, 0.7080, 0.7075], abs=1e-4)


@pytest.mark.slow
@pytest.mark.usefixtures("seeded")
@pytest.mark.parametrize("epsilon", [0.1, 1, 10])
def test_wine_has_the_reference_rmse(bench, epsilon):
    # Below ε = 1, a median of 100 fits has a standard error of nearly half the tolerance.
    draws = 500 if epsilon < 1 else 100
    for (method, name), expected in bench["REFERENCE"].items():
        found = bench["rmse"](name, draws, epsilon=epsilon, method=method)
        reference = expected[bench["EPSILONS"].index(epsilon)]
        assert found == pytest.approx(reference, abs=bench["tolerance"](epsilon)), (method, name)
