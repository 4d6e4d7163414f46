"""Applying a module in the channels-last layout, which is faster, unnoticed by users' code.

`Tensor.view` fails on such a tensor. So weights and gradients keep the usual layout, and only what
passes between the layers changes.
"""

from typing import cast

import torch
from torch import Tensor, nn
from torch.func import functional_call

Anatomy = list[tuple[type, str, int]]

# In this layout PyTorch sums a batch's statistics in plain float32, which loses digits on many.
_MOST_PIXELS = 2**19


def in_channels_last(module: nn.Module, images: Tensor) -> Tensor:
    """Return `module(images)`."""
    if images[:, 0].numel() > _MOST_PIXELS:
        return cast(Tensor, module(images.contiguous()))
    given = _shielded(images).clone(memory_format=torch.channels_last)
    named = module.named_parameters() if torch.is_grad_enabled() else ()
    filters = {name: _shielded(each) for name, each in named if each.ndim == 4}
    result: Tensor = functional_call(module, filters, given) if filters else module(given)
    return result


def _shielded(tensor: Tensor) -> Tensor:
    """Return the same values. The gradient that comes back through them has the usual layout."""
    return tensor.flatten().view_as(tensor) if tensor.requires_grad else tensor


def takes_channels_last(module: nn.Module, images: Tensor) -> bool:
    """Try both passes in both modes. This may change the module."""
    try:
        for is_training in (True, False):
            with torch.enable_grad():
                torch.autograd.backward(in_channels_last(module.train(is_training), images).sum())
    except (AssertionError, RuntimeError):
        return False
    return True


def anatomy(module: nn.Module) -> Anatomy:
    """Return what changes with a layer, its settings or a hook, but not with the weights."""
    return [(type(each), each.extra_repr(), hooks(each)) for each in module.modules()]


def hooks(layer: nn.Module) -> int:
    """Count what has been attached to a layer's passes, a `forward` of its own included."""
    forward = len(layer._forward_hooks) + len(layer._forward_pre_hooks) + ("forward" in vars(layer))
    return forward + len(layer._backward_hooks) + len(layer._backward_pre_hooks)
