"""Federated meta-learning under attack, on Flower.

The public Python interface is what this module, `fedmeta.extend`, `fedmeta.privacy`,
`fedmeta.release` and `fedmeta.transparency` export. Everything else may change.
"""

import os
from collections.abc import Iterable, Sequence
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Literal, overload

from fedmeta.errors import FedmetaError
from fedmeta.result import Comparison, Prediction, Result
from fedmeta.version import __version__ as __version__

__all__ = ["Comparison", "FedmetaError", "Prediction", "Result", "classify", "compare", "run"]

# Flower and Ray read these when they are imported. A user's own setting wins.
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
os.environ.setdefault("FLWR_DISABLE_UPDATE_CHECK", "1")


def __getattr__(name: str) -> ModuleType:
    """Load a library on first use, so that `import fedmeta` stays quick."""
    if name in ("extend", "privacy", "release", "transparency"):
        return import_module(f"fedmeta.{name}")
    raise AttributeError(f"module 'fedmeta' has no attribute {name!r}")


@overload
def run(
    overrides: Sequence[str] = (), *, multirun: Literal[False] = False, quiet: bool = False
) -> Result: ...
@overload
def run(
    overrides: Sequence[str] = (), *, multirun: Literal[True], quiet: bool = False
) -> Comparison: ...
def run(
    overrides: Sequence[str] = (), *, multirun: bool = False, quiet: bool = False
) -> Result | Comparison:
    """Run one experiment or a sweep, as `fedmeta run` does.

    Example:
        >>> result = fedmeta.run(["experiment=smoke", "seed=1"])
        >>> result.results[0]["accuracy"]
        >>> grid = fedmeta.run(["defense=none,median", "seed=0,1", "out=grid"], multirun=True)
        >>> grid.rows[0]["backdoor_heldout"]

    Args:
        overrides: `key=value` strings, as on the command line.
        multirun: Run every combination of `key=a,b` values, and compare the runs in `out`.
        quiet: Show no progress. Warnings still go to the `fedmeta` logger.

    Raises:
        FedmetaError: A setting, the data or the output folder cannot be used. Or a sweep's job
            failed: the others have then run, and `compare` gives their results.
    """
    from fedmeta.cli.terminal import TerminalProgress
    from fedmeta.config.compose import compose_run
    from fedmeta.experiment.simulation import start
    from fedmeta.progress import Progress

    arguments = [overrides] if isinstance(overrides, str) else overrides
    progress = Progress() if quiet else TerminalProgress()
    if not multirun:
        return start(compose_run(arguments), progress)

    from fedmeta.experiment.sweep import plan_sweep, run_sweep

    return run_sweep(plan_sweep(arguments, progress), progress)


def compare(
    folders: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    *,
    out: str | os.PathLike[str] | None = None,
) -> Comparison:
    """Compare finished runs on one page, as `fedmeta report` does.

    Args:
        folders: A sweep's folder, or several folders of sweeps or runs.
        out: The page's folder. None: the one sweep's own, or else a new one under `outputs`.

    Raises:
        FedmetaError: A folder holds no run, no run is finished, or `out` cannot be used.
    """
    from fedmeta.progress import Progress
    from fedmeta.reports.comparing import page as comparing

    named = [folders] if isinstance(folders, str | os.PathLike) else folders
    paths = comparing.without_comparison_files([Path(each) for each in named])
    return comparing.compare(paths, None if out is None else Path(out), Progress())


def classify(
    checkpoint: str | os.PathLike[str],
    examples: str | os.PathLike[str],
    images: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    *,
    own: str | os.PathLike[str] | None = None,
    steps: int | None = None,
    cache: bool = True,
    quiet: bool = False,
) -> list[Prediction]:
    """Sanitize a shared model and classify new images, as `fedmeta classify` does.

    Example:
        >>> for each in fedmeta.classify("shared.safetensors", "examples", "new"):
        ...     print(each.image, each.label, each.confidence)

    Args:
        checkpoint: A file from a run's `checkpoints` folder. It need not be trusted.
        examples: A folder with a folder of trusted images for each label.
        images: A folder or an image file, or several of them.
        own: More trusted images, a folder for each class. Only the sanitizer learns from them.
        steps: The sanitizer's training steps. None: as in experiments.
        cache: Keep the sanitized model, so that a later call with the same data skips training.
        quiet: Show no progress. Warnings still go to the `fedmeta` logger.

    Raises:
        FedmetaError: The checkpoint, a folder or an image cannot be used.
    """
    from fedmeta import classifier
    from fedmeta.cli.terminal import TerminalProgress
    from fedmeta.progress import Progress

    progress = Progress() if quiet else TerminalProgress()
    return classifier.classify(checkpoint, examples, images, own, steps, cache, progress)
