"""Reading `init=`: a checkpoint or a safetensors state dict, as a model's starting weights."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError

from fedmeta.core.errors import ConfigError
from fedmeta.core.progress import Progress
from fedmeta.data.layouts import some_of
from fedmeta.models.base import Model
from fedmeta.models.tensors import Tensors
from fedmeta.storage.checkpoints import (
    is_checkpoint,
    read_whole,
    require_file,
    require_same_constants,
)

IGNORED_STATISTICS = (
    "The model's pretrained batch normalisation is not frozen, so it uses each batch's statistics "
    "and not the loaded ones. To keep those, call .eval() on it in the constructor."
)

_HEAD = ("head.weight", "head.bias")
_STATISTICS = ("running_mean", "running_var")
_COUNTER = "num_batches_tracked"

Arrays = Mapping[str, NDArray[Any]]


def with_initial(model: Model, path: Path, progress: Progress) -> Model:
    """Return `model` with the file's tensors as its `given` ones. Every parameter must be there."""
    require_file(path)
    ours = is_checkpoint(path)
    found = _of_checkpoint(path, model) if ours else _of_state_dict(path)
    shapes = {name: each.shape for name, each in model.built_in.items()} | model.embedding_shapes
    source = _matched(list(shapes), found)
    # A checkpoint leaves out the constants that its model's code makes.
    needed = model.embedding_shapes if ours else model.required
    if missing := [name for name in needed if name not in source]:
        names = [name.removeprefix("embedding.") for name in missing]
        raise ConfigError(
            f"init={path} lacks {len(missing)} of the model's {len(needed)} tensors: "
            f"{some_of(names)}. It has {some_of(list(found)) or 'none'}. To load only a part of a "
            "model, do so in its constructor."
        )
    for name, theirs in source.items():
        if found[theirs].shape != shapes[name]:
            raise ConfigError(
                f"init={path} has {theirs} of shape {found[theirs].shape}, and the model needs "
                f"{shapes[name]}."
            )
    head = {name: name for name in _HEAD if name in found and name not in source.values()}
    if len(head) == len(_HEAD) and all(found[n].shape == model.shapes[n] for n in _HEAD):
        source |= head
    if broken := [name for name in source.values() if not np.isfinite(found[name]).all()]:
        raise ConfigError(f"init={path} has values that are not finite, in {broken[0]}.")
    _warn_of_unused(path, [name for name in found if name not in source.values()], progress)
    loaded = {name: found[theirs] for name, theirs in source.items()}
    model = replace(model, given=Tensors({**model.given, **loaded}))
    if ours:
        require_same_constants(path, model)
    return model


def _of_checkpoint(path: Path, model: Model) -> Arrays:
    name, tensors = read_whole(path)
    if name != model.name:
        raise ConfigError(f"init={path} holds model={name}, and this run has model={model.name}.")
    return tensors


def _of_state_dict(path: Path) -> Arrays:
    from safetensors.torch import load_file  # NumPy has no bfloat16

    try:
        tensors = load_file(path)
    except SafetensorError as error:
        raise ConfigError(
            f"init={path} is damaged or not safetensors ({error}). fedmeta unpickles nothing, so "
            "save a state dict with safetensors.torch.save_file."
        ) from error
    return {n: (t.float() if t.is_floating_point() else t).numpy() for n, t in tensors.items()}


def _matched(ours: Collection[str], theirs: Collection[str]) -> dict[str, str]:
    """Return the file's name for each of our tensors that it has.

    Either side may wrap the other's module, as in `embedding.net.` or `module.`, so the pair of
    prefixes that matches most names is taken. The shorter ones win a tie.
    """

    def prefixes(names: Collection[str]) -> list[str]:
        heads = (".".join(name.split(".")[:-1][:depth]) for name in names for depth in range(4))
        return sorted({head and f"{head}." for head in heads}, key=lambda each: (len(each), each))

    def inside(names: Collection[str], prefix: str) -> set[str]:
        return {name.removeprefix(prefix) for name in names if name.startswith(prefix)}

    mine, others = ({p: inside(names, p) for p in prefixes(names)} for names in (ours, theirs))
    pairs = [(own, other) for own in mine for other in others]
    if not pairs:
        return {}
    own, other = max(pairs, key=lambda pair: len(mine[pair[0]] & others[pair[1]]))
    return {own + name: other + name for name in sorted(mine[own] & others[other])}


def _warn_of_unused(path: Path, unused: list[str], progress: Progress) -> None:
    if any(name.endswith(_STATISTICS) for name in unused):
        progress.warn(IGNORED_STATISTICS)
    if rest := [name for name in unused if not name.endswith((*_STATISTICS, _COUNTER))]:
        progress.warn(f"The model has no place for these tensors of {path}: {some_of(rest)}.")
