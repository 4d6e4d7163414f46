"""The private models as scikit-learn estimators. A fitted one holds no training row."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.validation import check_is_fitted

from fedmeta.core import series
from fedmeta.core.errors import printable
from fedmeta.privacy import Ledger, PrivacyError, checks
from fedmeta.privacy.values import Floats, array_of, column, flat
from fedmeta.release.models.densities import plan_density, plan_histogram
from fedmeta.release.models.features import MOST_FREQUENCIES
from fedmeta.release.models.inputs import matrix, names_in
from fedmeta.release.models.kernels import plan_gaussian_process, plan_svm
from fedmeta.release.models.model import ReleasedModel
from fedmeta.release.models.plan import Plan
from fedmeta.release.models.regression import plan_regression


@dataclass(kw_only=True, repr=False, eq=False)
class _Private(BaseEstimator):  # type: ignore[misc]
    epsilon: float
    bounds_X: Any = None
    ledger: Ledger | None = None

    def fit(self, X: ArrayLike, y: Any = None) -> Self:
        """Spend ε, charging `ledger` if there is one, and set `model_` to the `ReleasedModel`.

        Raises:
            PrivacyError: A setting or the data cannot be used, or the budget cannot pay. Nothing
                was spent.
        """
        settings = self.get_params(deep=False)
        if not isinstance(ledger := settings.pop("ledger"), Ledger | None):
            raise checks.refusal("ledger", "a fedmeta.privacy.Ledger, or None", ledger)
        if y is None and isinstance(self, RegressorMixin | ClassifierMixin):
            raise PrivacyError("This model needs a target. Call fit(X, y).")
        cells = matrix(X)
        _warn_of_doubts(X, y)
        if getattr(y, "shape", ())[1:] == (1,):  # a data frame of one column
            y = array_of("y", y).ravel()
        plan = self._plan(cells, y, _in_order_of(X, settings)).named(names_in(X))
        self.model_ = plan.charge(ledger) if ledger else plan.draw()
        self.n_features_in_ = len(self.model_.bounds_X[0])
        return self

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """Return the target, the class or the density of each row. It spends nothing."""
        return self._fitted().predict(X)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as JSON, for `fedmeta.release.load`. No file is overwritten."""
        self._fitted().save(path)

    def _fitted(self) -> ReleasedModel:
        check_is_fitted(self)
        return self.model_

    def _plan(self, X: Floats, y: Any, settings: dict[str, Any]) -> Plan:
        raise NotImplementedError


@dataclass(kw_only=True, repr=False, eq=False)
class PrivateLinearRegression(RegressorMixin, _Private):  # type: ignore[misc]
    """Least squares with ε-DP for whole rows.

    Args:
        epsilon: What each fit spends.
        bounds_X: (lower, upper), each one number or one for each column. Rows are clipped to them.
            A Series is matched to a data frame's columns by name.
        bounds_y: (lower, upper). Targets and predictions are clipped to them.
        method: "functional", or "objective", which is more accurate but is not hardened.
            "functional-zhang" and "objective-squared" are their noisier published forms.
        ledger: A `fedmeta.privacy.Ledger` that each fit is charged to.
    """

    bounds_y: Any = None
    method: str = "functional"
    _kind: ClassVar[str] = "linear"

    @property
    def coef_(self) -> Floats:
        return self._fitted().line()[0]

    @property
    def intercept_(self) -> float:
        return self._fitted().line()[1]

    def _plan(self, X: Floats, y: Any, settings: dict[str, Any]) -> Plan:
        return plan_regression(X, column("y", y), kind=self._kind, **settings)


@dataclass(kw_only=True, repr=False, eq=False)
class PrivateRidge(PrivateLinearRegression):
    """`PrivateLinearRegression` with penalty·‖θ‖² added to the mean squared error.

    Example:
        >>> ridge = PrivateRidge(epsilon=1, bounds_X=([0, 18], [9, 90]), bounds_y=(0, 100))
        >>> ridge.fit(X, y).predict(X)
    """

    penalty: float = 0.001
    _kind: ClassVar[str] = "ridge"


@dataclass(kw_only=True, repr=False, eq=False)
class PrivateLasso(PrivateLinearRegression):
    """`PrivateLinearRegression` with penalty·‖θ‖₁ added to the mean squared error."""

    penalty: float = 0.001
    _kind: ClassVar[str] = "lasso"


@dataclass(kw_only=True, repr=False, eq=False)
class PrivateElasticNet(PrivateLinearRegression):
    """`PrivateLinearRegression` with penalty·(l1_ratio·‖θ‖₁ + (1 - l1_ratio)·‖θ‖²) added."""

    penalty: float = 0.001
    l1_ratio: float = 0.5
    _kind: ClassVar[str] = "elastic-net"


@dataclass(kw_only=True, repr=False, eq=False)
class PrivateHistogram(_Private):
    """Even bins of one column, with ε-DP for whole rows. `predict` gives the density."""

    bins: int = 20

    def _plan(self, X: Floats, y: Any, settings: dict[str, Any]) -> Plan:
        return plan_histogram(X, **settings)


@dataclass(kw_only=True, repr=False, eq=False)
class _Kernel(_Private):
    delta: float
    bandwidth: Any = None
    frequencies: int = 256
    calibration: str = "analytic"


@dataclass(kw_only=True, repr=False, eq=False)
class PrivateKernelDensity(_Kernel):
    """A Gaussian kernel density with (ε, δ)-DP for whole rows. `predict` gives the density.

    Args:
        delta: Well under one over the number of rows. 0 gives pure ε-DP, with more noise.
        bandwidth: In the columns' units: one number, or one for each. None: from the bounds.
        frequencies: The most waves that the kernel is made of.
        calibration: "analytic", or "hall", which adds more noise and needs ε ≤ 1.
    """

    frequencies: int = MOST_FREQUENCIES

    def _plan(self, X: Floats, y: Any, settings: dict[str, Any]) -> Plan:
        return plan_density(X, **settings)


@dataclass(kw_only=True, repr=False, eq=False)
class PrivateGaussianProcess(RegressorMixin, _Kernel):  # type: ignore[misc]
    """Gaussian-process regression with (ε, δ)-DP. It gives no variance, which would leak inputs.

    Args:
        method: "huber" bounds each row's pull. "mean" is the plain posterior mean, and needs far
            more noise. Both protect whole rows. "mean-labels-only" takes X to be public.
        alpha: The observations' variance over the prior's. None: from n, ε and δ.
    """

    bounds_y: Any = None
    method: str = "huber"
    alpha: float | None = None

    def _plan(self, X: Floats, y: Any, settings: dict[str, Any]) -> Plan:
        return plan_gaussian_process(X, column("y", y), **settings)


@dataclass(kw_only=True, repr=False, eq=False)
class PrivateSVM(ClassifierMixin, _Kernel):  # type: ignore[misc]
    """A kernel SVM with no intercept, and with (ε, δ)-DP for whole rows.

    Args:
        classes: The two labels. They are public, so they are not taken from y.
        C: The weight of the hinge loss. The noise grows with it. None: from n, ε and δ.
    """

    classes: Any = (0, 1)
    C: float | None = None

    @property
    def classes_(self) -> NDArray[Any]:
        return np.array(self._fitted().classes)

    def decision_function(self, X: ArrayLike) -> Floats:
        """Return a score that is above 0 for the second of `classes_`, which are sorted."""
        return self._fitted().values(X)

    def _plan(self, X: Floats, y: Any, settings: dict[str, Any]) -> Plan:
        given = array_of("classes", self.classes, object)
        labels = flat("y", array_of("y", y, object))
        pair = [each.item() if isinstance(each, np.generic) else each for each in given.flat]
        is_plain = any(all(isinstance(each, kind) for each in pair) for kind in (str, int | float))
        if given.shape != (2,) or not is_plain or pair[0] == pair[1]:
            raise checks.refusal("classes", "two different numbers or texts", self.classes)
        # scikit-learn's scores take the second class to be the greater. Its cross_val_predict
        # codes the labels as 0 and 1 before it fits, and the model then answers in those.
        for first, second in (sorted(pair), (0, 1)):
            if ((labels == first) | (labels == second)).all():
                break
        else:
            raise PrivacyError(
                f"y must hold only {sorted(pair)}. Name its two labels with classes=, and drop the "
                "rows that have none."
            )
        settings = settings | {"classes": [first, second]}
        return plan_svm(X, np.where(labels == second, 1, -1), **settings)


def _in_order_of(X: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings, with those that are given by column name put in the order of `X`."""
    bounds, ordered = settings["bounds_X"], dict(settings)
    names = list(X.columns) if hasattr(X, "columns") else None
    if series.is_pandas(bounds) and bounds.ndim == 2:  # a row of lower bounds, and one of upper
        by_row = names is not None and set(names) <= set(bounds.index)
        bounds = [row for _, row in (bounds.T if by_row else bounds).iterrows()]
    if isinstance(bounds, tuple | list):
        ends = bounds if names else series.aligned(*bounds)
        ordered["bounds_X"] = tuple(_by_name("bounds_X", end, names) for end in ends)
    if "bandwidth" in settings:
        ordered["bandwidth"] = _by_name("bandwidth", settings["bandwidth"], names)
    return ordered


def _by_name(setting: str, value: Any, names: list[Any] | None) -> Any:
    if names is None or not (series.has_index(value) or isinstance(value, Mapping)):
        return value
    if not (absent := [name for name in names if name not in value]):
        return [value[name] for name in names]
    if list(value.keys()) == list(range(len(value))):  # it has no names
        return value
    raise PrivacyError(
        f"{setting} has nothing for the column {printable(repr(absent[0]))} of X. Name each "
        "column in it, or give a plain list in their order."
    )


def _warn_of_doubts(X: Any, y: Any) -> None:
    """Name the two ways in which scikit-learn's conventions depart from pandas'."""
    if series.is_reordered(X, y):
        warnings.warn(
            "X and y have their index in different orders, and their rows are paired by position. "
            "To pair them by index, pass y.loc[X.index].",
            stacklevel=3,
        )
    columns = X.items() if series.is_pandas(X) and X.ndim == 2 else [("X", X)]
    if coded := [
        n for n, each in columns if series.is_categorical(each) and not each.dtype.ordered
    ]:
        warnings.warn(
            f"The categories of {printable(coded)} are taken as amounts. If they are codes, "
            "encode them with pandas.get_dummies.",
            stacklevel=3,
        )
