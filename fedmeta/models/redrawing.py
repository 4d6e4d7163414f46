"""Finding the weights that a module's constructor loads, and drawing them anew at random."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn


def undrawn(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> list[str]:
    """Name the tensors that are the same in two builds of a module, under different seeds."""
    return [name for name, each in first.items() if torch.equal(each, second[name])]


def is_learnt(module: nn.Module, name: str) -> bool:
    """Tell whether a parameter that no seed affects could hold what some training taught.

    One with a single value could not. Nor could a frozen vector outside any layer, such as the
    channels' means.
    """
    parameter = module.get_parameter(name)
    if not parameter.numel() or parameter.min() == parameter.max():
        return False
    is_layers = hasattr(_owner(module, name), "reset_parameters")
    return parameter.requires_grad or is_layers or parameter.squeeze().ndim > 1


@torch.no_grad()
def redraw(module: nn.Module, names: Collection[str]) -> None:
    """Draw the named parameters by their layers' own rule, or else from their mean and spread."""
    loaded = {name: module.get_parameter(name).clone() for name in names}
    for owner in dict.fromkeys(_owner(module, name) for name in names):
        if callable(reset := getattr(owner, "reset_parameters", None)):
            reset()
    for name, before in loaded.items():
        if torch.equal(parameter := module.get_parameter(name), before):
            parameter.normal_(before.mean().item(), before.std().item())


def _owner(module: nn.Module, name: str) -> nn.Module:
    return module.get_submodule(name.rpartition(".")[0])
