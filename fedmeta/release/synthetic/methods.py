"""The methods that draw one column of every copy, given the columns before it.

The linear model and the network draw from a fit, with new parameters for each copy. The tree and
the forest give each row the value of a donor, which is a real row in its leaf. Numbers
are smoothed afterwards.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from scipy import linalg, sparse

from fedmeta.core.arrays import Rng
from fedmeta.core.errors import DataError
from fedmeta.release.synthetic.variables import Indices, Reals, Variable
from fedmeta.tables.errors import quoted

LEAF = 5  # the fewest rows that may stand behind a drawn value
TREES = 10
_DEPTH = 64  # a tree that peels off one leaf at a time would take quadratic time
_ORDERED_LEVELS = 1000
BOOTSTRAP_ROWS = 50_000
_COLLINEAR = 1e-10
_HIDDEN, _BATCH, _STEPS, _MOST_EPOCHS = 32, 200, 1500, 60
_CHUNK = 20_000
_INDICATOR_LEVELS = 100
_WIDEST = 2000


def linear(predictors: Sequence[Variable], target: Variable, rng: Rng) -> list[Reals]:
    """Draw from a Bayesian normal regression, or from a logistic one for categories."""
    from sklearn.linear_model import LogisticRegression

    if target.labels is not None:
        return _bootstrapped(lambda _: LogisticRegression(max_iter=200), predictors, target, rng)
    matrices = _designs(predictors)
    real = next(matrices)
    gram = (real.T @ real).toarray()
    triangle, order = linalg.qr(gram, mode="r", pivoting=True)
    kept = order[abs(triangle.diagonal()) > _COLLINEAR * abs(triangle[0, 0])]
    if (freedom := len(target.real) - len(kept)) < 1:
        raise DataError(
            f"A linear model of {quoted(target.name)} needs more rows than its {len(kept)} terms. "
            "Release fewer columns, or use the tree."
        )
    mean, scale = _location_and_scale(target.real)
    real, y = real[:, kept], (target.real - mean) / scale
    root = linalg.cholesky(gram[np.ix_(kept, kept)])
    fitted = linalg.cho_solve((root, False), real.T @ y)
    squares = ((y - real @ fitted) ** 2).sum()
    drawn = []
    for copy in matrices:
        sigma = np.sqrt(squares / rng.chisquare(freedom))
        beta = fitted + sigma * linalg.solve_triangular(root, rng.normal(size=len(kept)))
        drawn.append(mean + scale * rng.normal(copy[:, kept] @ beta, sigma))
    return drawn


def network(predictors: Sequence[Variable], target: Variable, rng: Rng) -> list[Reals]:
    """Draw a network's prediction plus an out-of-bag residual, or a class by its probability."""
    from sklearn.neural_network import MLPClassifier, MLPRegressor

    def create(rows: int) -> Any:
        batch = min(_BATCH, max(rows // 8, 1))
        return (MLPRegressor if target.labels is None else MLPClassifier)(
            hidden_layer_sizes=(_HIDDEN,),
            alpha=0.05,
            batch_size=batch,
            learning_rate_init=0.003,
            max_iter=min(_STEPS * batch // rows, _MOST_EPOCHS),
            random_state=int(rng.integers(2**32)),
        )

    return _bootstrapped(create, predictors, target, rng)


def trees(
    predictors: Sequence[Variable], target: Variable, rng: Rng, count: int = 1
) -> list[Reals]:
    """Grow `count` trees, and send each row down one of them, picked at random."""
    from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

    tables = zip(*(_ranks(each, target) for each in predictors), strict=True)
    real, *copies = (np.array(columns, np.float32).T for columns in tables)
    if target.labels is None:
        mean, scale = _location_and_scale(target.real)
        kind, y = DecisionTreeRegressor, (target.real - mean) / scale
    else:
        kind, y = DecisionTreeClassifier, target.real
    picks = [rng.integers(count, size=len(each)) for each in copies]
    drawn = [np.empty(len(each)) for each in copies]
    # Trees are grown and dropped in turn, since each holds a count for every node and class.
    for index in range(count):
        model = kind(
            min_samples_leaf=LEAF,
            max_depth=_DEPTH,
            max_features=None if count == 1 else (real.shape[1] + 1) // 2,
            random_state=int(rng.integers(2**32)),
        )
        resampled = np.bincount(rng.integers(len(y), size=len(y)), minlength=len(y))
        model.fit(real, y, sample_weight=None if count == 1 else resampled)
        real_leaves = model.apply(real)
        for copy, pick, values in zip(copies, picks, drawn, strict=True):
            if (rows := pick == index).any():
                values[rows] = target.real[draw_donors(real_leaves, model.apply(copy[rows]), rng)]
    return drawn


Method = Callable[[Sequence[Variable], Variable, Rng], list[Reals]]
METHODS: dict[str, Method] = {
    "linear": linear,
    "tree": trees,
    "forest": partial(trees, count=TREES),
    "network": network,
}


def _designs(predictors: Sequence[Variable]) -> Iterator[Any]:
    """Yield the real table's sparse design matrix, and then each copy's."""
    for blocks in zip(*map(_terms, predictors), strict=True):
        design = sparse.hstack(blocks, format="csr")
        if design.shape[1] > _WIDEST:
            raise DataError(
                f"The predictors make more than {_WIDEST:,} terms, which is the limit of this "
                "method. Release fewer columns, or use the tree or the forest."
            )
        yield design


def _terms(variable: Variable) -> Iterator[Any]:
    """Code a predictor in each table: categories as indicators, and numbers standardised."""
    if variable.labels is not None:
        places = _pooled(variable, _INDICATOR_LEVELS)
        indicators = sparse.identity(int(places.max()) + 1, format="csr")
        return (indicators[places[each.astype(np.intp)]] for each in variable.parts)
    mean, scale = _location_and_scale(variable.real)
    return (
        sparse.csr_matrix(np.column_stack([np.nan_to_num((each - mean) / scale), np.isnan(each)]))
        for each in variable.parts
    )


def _bootstrapped(
    create: Callable[[int], Any], predictors: Sequence[Variable], target: Variable, rng: Rng
) -> list[Reals]:
    matrices = _designs(predictors)
    real, rows, drawn = next(matrices), len(target.real), []
    mean, scale = _location_and_scale(target.real) if target.labels is None else (0, 1)
    y = (target.real - mean) / scale
    for copy in matrices:
        bag = rng.integers(rows, size=min(rows, BOOTSTRAP_ROWS))
        if np.ptp(y[bag]) == 0:  # no classifier takes a single class
            drawn.append(np.full(copy.shape[0], target.real[bag[0]]))
            continue
        model = _fitted(create(len(bag)), real[bag], y[bag])
        if target.labels is not None:
            drawn.append(np.concatenate([_classes(model, part, rng) for part in _chunks(copy)]))
            continue
        outside = np.flatnonzero(np.bincount(bag, minlength=rows) == 0)
        others = rng.permutation(outside)[:BOOTSTRAP_ROWS] if len(outside) else bag
        residuals = y[others] - model.predict(real[others])
        predicted = np.concatenate([model.predict(part) for part in _chunks(copy)])
        drawn.append(mean + scale * (predicted + rng.choice(residuals, len(predicted))))
    return drawn


def _fitted(model: Any, features: Any, y: Reals) -> Any:
    from sklearn.exceptions import ConvergenceWarning

    with warnings.catch_warnings():
        # The number of steps is fixed on purpose, and the report shows what the fit is worth.
        warnings.simplefilter("ignore", ConvergenceWarning)
        # A network swallows Ctrl-C, and would go on to release what it had not learnt.
        warnings.filterwarnings("error", "Training interrupted")
        try:
            return model.fit(features, y)
        except UserWarning as warning:
            if "interrupted" in str(warning):
                raise KeyboardInterrupt from None
            raise


def _chunks(matrix: Any) -> Iterator[Any]:
    return (matrix[start : start + _CHUNK] for start in range(0, matrix.shape[0], _CHUNK))


def _classes(model: Any, features: Any, rng: Rng) -> Reals:
    below = model.predict_proba(features).cumsum(axis=1)[:, :-1]
    return np.asarray(model.classes_[(below <= rng.random((len(below), 1))).sum(axis=1)])


def draw_donors(real_leaves: Indices, leaves: Indices, rng: Rng) -> Indices:
    """Pick a real row in each of `leaves`, with Dirichlet(1) weights within the leaf."""
    order = np.argsort(real_leaves, kind="stable")
    ends = np.cumsum(sizes := np.bincount(real_leaves))
    start, end = (ends - sizes)[leaves], ends[leaves]
    mass = np.append(0, rng.exponential(size=len(order)).cumsum())
    place = mass.searchsorted(rng.uniform(mass[start], mass[end]), side="right") - 1
    return np.asarray(order[place.clip(start, end - 1)])


def _ranks(variable: Variable, target: Variable) -> Iterator[Indices]:
    """Rank a predictor in the real table and each copy. Ranks lose nothing in single precision."""
    if variable.labels is None:
        return map(np.unique(variable.real).searchsorted, variable.parts)  # NaN sorts last
    places = _pooled(variable, _ORDERED_LEVELS)
    scores = _scores(places[variable.real.astype(np.intp)], int(places.max()) + 1, target)
    rank = scores.argsort(kind="stable").argsort()[places]
    return (rank[each.astype(np.intp)] for each in variable.parts)


def _scores(levels: Indices, count: int, target: Variable) -> Reals:
    """Score categories so that a threshold splits them well.

    The score is the target's mean, or else the first principal component of its classes' shares.
    """
    sizes = np.bincount(levels, minlength=count).clip(1)
    if target.labels is None:
        return np.asarray(np.bincount(levels, target.real - target.real.mean(), count) / sizes)
    counts = np.zeros((count, len(target.labels)))
    np.add.at(counts, (levels, target.real.astype(np.intp)), 1)
    shares = counts / sizes[:, None] - counts.sum(axis=0) / len(levels)
    shares[~counts.any(axis=1)] = 0
    axis = np.linalg.svd(shares * np.sqrt(sizes)[:, None], full_matrices=False)[2][0]
    return np.asarray(shares @ axis)


def _pooled(variable: Variable, most: int) -> Indices:
    """Map each category to its place among the commonest, and all the rest to one place more.

    A model that could tell a rare category, such as a name, would give that row its own value back.
    """
    counts = np.bincount(variable.real.astype(np.intp), minlength=len(variable.labels or ()))
    kept = np.argsort(-counts, kind="stable")[:most]
    kept = kept[counts[kept] >= LEAF]
    places = np.full(len(counts), len(kept), np.intp)
    places[kept] = np.arange(len(kept))
    return places


def _location_and_scale(values: Reals) -> tuple[float, float]:
    present = values[~np.isnan(values)]
    return (float(present.mean()), float(present.std()) or 1.0) if len(present) else (0.0, 1.0)
