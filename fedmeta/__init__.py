"""Federated meta-learning under attack, on Flower.

The public Python interface is what this module, `fedmeta.extend`, `fedmeta.flower`,
`fedmeta.privacy`, `fedmeta.release` and `fedmeta.transparency` export. Everything else may change.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

from fedmeta.api.loading import Comparison, Result
from fedmeta.core.errors import FedmetaError
from fedmeta.core.progress import Progress
from fedmeta.core.result import Prediction
from fedmeta.version import __version__ as __version__

if TYPE_CHECKING:
    from torch import nn

    from fedmeta.learning.network import Network

__all__ = [
    "Comparison",
    "FedmetaError",
    "Prediction",
    "Result",
    "classify",
    "compare",
    "evaluate",
    "export",
    "load",
    "load_model",
    "run",
    "sanitize",
]

_Settings = Sequence[str] | Mapping[str, Any]
_Module = TypeVar("_Module", bound="nn.Module")

# Flower and Ray read these when they are imported. A user's own setting wins.
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
os.environ.setdefault("FLWR_DISABLE_UPDATE_CHECK", "1")


def __getattr__(name: str) -> ModuleType:
    """Load a library on first use, so that `import fedmeta` stays quick."""
    if name in ("extend", "flower", "privacy", "release", "transparency"):
        return import_module(f"fedmeta.{name}")
    raise AttributeError(f"module 'fedmeta' has no attribute {name!r}")


@overload
def run(
    overrides: _Settings = (), *, multirun: Literal[False] = False, quiet: bool = False
) -> Result: ...
@overload
def run(
    overrides: _Settings = (), *, multirun: Literal[True], quiet: bool = False
) -> Comparison: ...
def run(
    overrides: _Settings = (), *, multirun: bool = False, quiet: bool = False
) -> Result | Comparison:
    """Run one experiment or a sweep, as `fedmeta run` does.

    Example:
        >>> result = fedmeta.run(["experiment=smoke", "seed=1"])
        >>> result.results[0]["accuracy"]
        >>> grid = fedmeta.run(["defense=none,median", "seed=0,1", "out=grid"], multirun=True)
        >>> grid.rows[0]["backdoor_heldout"]

    Args:
        overrides: `key=value` strings as on the command line, or a dict with dotted or nested keys.
        multirun: Run every combination of `key=a,b` values, or of a dict's lists, and compare the
            runs in `out`.
        quiet: Show no progress. Warnings still go to the `fedmeta` logger.

    Raises:
        FedmetaError: A setting, the data or the output folder cannot be used. Or a sweep's job
            failed: the others have then run, and `compare` gives their results.
    """
    from fedmeta.config.compose import compose_run
    from fedmeta.config.mappings import as_arguments
    from fedmeta.experiment.simulation import start

    arguments = as_arguments(overrides, sweep=multirun)
    if not multirun:
        return Result._of(start(compose_run(arguments), _progress(quiet)))

    from fedmeta.experiment.hydra_plugins import sweep

    return Comparison._of(sweep(arguments, _progress(quiet)))


def load(folder: str | os.PathLike[str], overrides: _Settings = ()) -> Result:
    """Open a finished run, or an evaluation of one.

    Example:
        >>> run = fedmeta.load("outputs/mine")
        >>> network = run.model("poisoned", adapter="sanitize", client=0)
        >>> run.predictions().groupby(["adapter", "measure", "client"]).correct.mean()

    Args:
        overrides: The code of a run that you did not start, as in `{"model": "FILE.py:Name"}`.
            Without it, no code that the folder names is run. `data.root` and `model.weights` may
            be given too.

    Raises:
        FedmetaError: The folder holds no finished run.
    """
    from fedmeta.config.mappings import as_arguments
    from fedmeta.config.overrides import require_keys
    from fedmeta.core.files import user_path
    from fedmeta.storage.folder import RunFolder

    stored = RunFolder(user_path(os.fspath(folder)))
    require_keys(
        arguments := as_arguments(overrides), ["data.root", "model.weights"], "a loaded run"
    )
    stored.manifest()
    if damage := stored.damage():
        Progress().warn(damage)
    return Result(stored.path, stored.summary(), arguments)


def evaluate(
    folder: str | os.PathLike[str], overrides: _Settings = (), *, quiet: bool = False
) -> Result:
    """Measure a finished run's models again, as `fedmeta evaluate` does.

    Example:
        >>> fedmeta.evaluate("outputs/mine", {"eval.adapters": ["mine.py:Mine"]}).table()

    Raises:
        FedmetaError: The folder holds no finished run, or a setting cannot change.
    """
    from fedmeta.config.mappings import as_arguments
    from fedmeta.core.files import user_path
    from fedmeta.experiment import simulation

    path = user_path(os.fspath(folder))
    return Result._of(simulation.evaluate(path, as_arguments(overrides), _progress(quiet)))


def load_model(
    checkpoint: str | os.PathLike[str],
    *,
    cohort: int = 0,
    model: "str | nn.Module | None" = None,
    model_args: Mapping[str, Any] | None = None,
) -> "Network":
    """Open a checkpoint by itself, and return its model as `Result.model` does.

    Example:
        >>> features = fedmeta.load_model("shared.safetensors").embed(images)

    Args:
        checkpoint: A file from a run's `checkpoints` folder, or from a kit. It need not be trusted.
        cohort: Whose model it is, if the checkpoint has one for each cohort.
        model: For a checkpoint of your own model: its code as FILE.py:Name, or an instance.
        model_args: The arguments of that code.

    Raises:
        FedmetaError: The file cannot be used, or has no such cohort.
    """
    from fedmeta.api import recipe

    return recipe.load_model(checkpoint, cohort, recipe.Recipe(model=model, model_args=model_args))


def sanitize(
    module: _Module,
    classes: Iterable[Any] | Mapping[Any, Any],
    *,
    steps: int | None = None,
    drawings: bool | None = None,
    start: _Module | None = None,
    quiet: bool = False,
) -> _Module:
    """Return a new module that has learnt what `module` makes of clean images, from a fresh start.

    Some of the images are held out, and it says what accuracy on them was before and after.

    Example:
        >>> clean = fedmeta.sanitize(run.model("poisoned"), run.client(0).classes)

    Args:
        module: Any embedding, or a `Network`. It need not be trusted, and is left as it is.
        classes: Trusted images, as a list or a dict with a tensor for each class. Each has the
            shape (count, channels, size, size), and floats from 0 to 1.
        steps: The training steps. None: 2,000; 80 with a `start`, and 200 on a backbone.
        drawings: Whether the images are light strokes on black, as Omniglot's are here, and not
            photographs. None: grey images that are mostly black are drawings.
        start: A pretrained module that you trust. The result is then a copy of it, trained further.
        quiet: Print nothing. Warnings still go to the `fedmeta` logger.

    Raises:
        FedmetaError: The images cannot be used, or the module does not take them.
    """
    from fedmeta.api.sanitizing import sanitized

    return sanitized(module, classes, steps, drawings, start, _progress(quiet))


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
    from fedmeta.reports.comparing import page as comparing

    named = [folders] if isinstance(folders, str | os.PathLike) else folders
    paths = comparing.without_comparison_files([Path(each) for each in named])
    return Comparison._of(comparing.compare(paths, None if out is None else Path(out), Progress()))


def classify(
    checkpoint: str | os.PathLike[str],
    examples: str | os.PathLike[str],
    images: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    *,
    own: str | os.PathLike[str] | None = None,
    steps: int | None = None,
    start: str | os.PathLike[str] | None = None,
    model: "str | nn.Module | None" = None,
    model_args: Mapping[str, Any] | None = None,
    adapter: str | None = None,
    adapter_args: Mapping[str, Any] | None = None,
    as_is: bool = False,
    tolerate: int | None = None,
    abstain: bool = False,
    cache: bool = True,
    quiet: bool = False,
) -> list[Prediction]:
    """Sanitize a shared model and classify new images, as `fedmeta classify` does.

    The models of a checkpoint with cohorts are sanitized apart and then vote; on a backbone they
    are sanitized only if `steps`, `start` or `own` is given. Each prediction's `certified` is the
    most hostile clients that could not have changed it.
    Some examples are held out of the sanitizer, and it says what the defence cost on them.

    Example:
        >>> for each in fedmeta.classify("shared.safetensors", "examples", "new"):
        ...     print(each.image, each.label, each.confidence)

    Args:
        checkpoint: A file from a run's `checkpoints` folder. It need not be trusted.
        examples: A folder with a folder of trusted images for each label.
        images: A folder or an image file, or several of them.
        own: More trusted images, a folder for each class. Only the sanitizer learns from them.
        steps: The sanitizer's steps. None: 2,000; 80 with a `start`, and 200 on a backbone.
        start: Pretrained weights that you trust, for the student to start from: a safetensors
            file, or "pretrained" for those that the model's code loads.
        model: For a checkpoint of your own model: its code as FILE.py:Name, or an instance.
        model_args: The arguments of that code.
        adapter: Your own `Adapter` as FILE.py:Name, in the sanitizer's place.
        adapter_args: The arguments of that code.
        as_is: Do not sanitize, so any backdoor stays. It is for a model that you have sanitized.
        tolerate: The hostile clients that the vote is to withstand. None: 1.
        abstain: Give None for a label that so many hostile clients could have changed.
        cache: Keep the sanitized model, so that a later call with the same data skips training.
        quiet: Show no progress. Warnings still go to the `fedmeta` logger.

    Raises:
        FedmetaError: The checkpoint, a folder or an image cannot be used.
    """
    from fedmeta.api import classifier
    from fedmeta.api.recipe import Recipe

    recipe = Recipe(
        own=own,
        steps=steps,
        start=start,
        model=model,
        model_args=model_args,
        adapter=adapter,
        adapter_args=adapter_args,
        as_is=as_is,
        tolerate=tolerate,
        abstain=abstain,
        cache=cache,
    )
    return classifier.classify(checkpoint, examples, images, recipe, _progress(quiet))


def export(
    checkpoint: str | os.PathLike[str],
    examples: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    own: str | os.PathLike[str] | None = None,
    steps: int | None = None,
    start: str | os.PathLike[str] | None = None,
    model: "str | nn.Module | None" = None,
    model_args: Mapping[str, Any] | None = None,
    adapter: str | None = None,
    adapter_args: Mapping[str, Any] | None = None,
    as_is: bool = False,
    tolerate: int | None = None,
    accept_loss: bool = False,
    cache: bool = True,
    quiet: bool = False,
) -> Path:
    """Write the classifier that `classify` would use to a file, as `fedmeta export` does.

    Example:
        >>> fedmeta.export("shared.safetensors", "examples", "mine.onnx")

    Args:
        out: A new file. It is ONNX if its name ends in .onnx, and `torch.export`'s if in .pt2.
        accept_loss: Write it even if the defence has ruined the model.

    The other arguments are those of `classify`.

    Raises:
        FedmetaError: An input cannot be used, or the defence has ruined the model.
    """
    from fedmeta.api import exporting
    from fedmeta.api.recipe import Recipe

    recipe = Recipe(
        own=own,
        steps=steps,
        start=start,
        model=model,
        model_args=model_args,
        adapter=adapter,
        adapter_args=adapter_args,
        as_is=as_is,
        tolerate=tolerate,
        cache=cache,
    )
    return exporting.export(checkpoint, examples, out, recipe, accept_loss, _progress(quiet))


def _progress(quiet: bool) -> Progress:
    from fedmeta.cli.terminal import TerminalProgress

    return Progress() if quiet else TerminalProgress()
