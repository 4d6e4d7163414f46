"""Releasing models with differential privacy, and synthetic data without it.

The estimators follow scikit-learn's conventions. Their bounds and settings are public, so choose
them without looking at the data. Every fit spends its ε, and predicting spends nothing. The noise
comes from the operating system, and takes no seed.

Each name is loaded on first use. `load` and `ReleasedModel` work without scikit-learn.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fedmeta.core.extras import require

if TYPE_CHECKING:
    from fedmeta.release import synthetic, trips
    from fedmeta.release.models.estimators import (
        PrivateElasticNet,
        PrivateGaussianProcess,
        PrivateHistogram,
        PrivateKernelDensity,
        PrivateLasso,
        PrivateLinearRegression,
        PrivateRidge,
        PrivateSVM,
    )
    from fedmeta.release.models.model import ReleasedModel, load

__all__ = [
    "PrivateElasticNet",
    "PrivateGaussianProcess",
    "PrivateHistogram",
    "PrivateKernelDensity",
    "PrivateLasso",
    "PrivateLinearRegression",
    "PrivateRidge",
    "PrivateSVM",
    "ReleasedModel",
    "load",
    "synthetic",
    "trips",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in ("ReleasedModel", "load"):
        return getattr(import_module(f"{__name__}.models.model"), name)
    require("sklearn", "release", f"{__name__}.{name}")
    if name in ("synthetic", "trips"):
        return import_module(f"{__name__}.{name}")
    return getattr(import_module(f"{__name__}.models.estimators"), name)


def __dir__() -> list[str]:
    return __all__
