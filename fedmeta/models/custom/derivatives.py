"""Where a user's module would give wrong derivatives, or none."""

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node, disable_saved_tensors_hooks
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedmeta.core.errors import ConfigError

_CALL_DIRECTLY = "Call the block directly, or turn the model's gradient checkpointing off."


class TwiceDifferentiable(TorchFunctionMode):
    """Keeps attention off its fused kernels, which have no second derivative.

    PyTorch's `sdpa_kernel` would do so for all threads, whose results would then depend on timing.
    """

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention:
            return _unfused_attention(*args, **kwargs)
        if func is functional.multi_head_attention_forward and not kwargs.get("need_weights", True):
            return func(*args, **kwargs | {"need_weights": True})[0], None
        return func(*args, **kwargs)


def _unfused_attention(
    query: Tensor, key: Tensor, value: Tensor, *rest: Any, **more: Any
) -> Tensor:
    """No fused kernel takes more than four dimensions."""
    query, key, value = (each[None, None, None] for each in (query, key, value))
    return functional.scaled_dot_product_attention(query, key, value, *rest, **more)[0, 0, 0]


def without_checkpointing(lent: str) -> AbstractContextManager[None]:
    """Refuse to compute a block again in the backward pass, when it no longer has what was lent."""
    context: AbstractContextManager[None] = disable_saved_tensors_hooks(
        f"torch.utils.checkpoint would compute a block again without {lent}. {_CALL_DIRECTLY}"
    )
    return context


def with_weights(module: nn.Module, weights: dict[str, Tensor], inputs: Any) -> Tensor:
    """Apply `module` with other values for the named parameters."""
    with without_checkpointing("the changed weights"):
        output: Tensor = torch.func.functional_call(module, weights, inputs)
    return output


def unreached_parameters(module: nn.Module, images: Tensor) -> list[str]:
    """Name the trainable parameters that get no gradient. Reentrant checkpointing is refused."""
    trial = copy.deepcopy(module)
    nodes = _graph(trial.train(), images)
    if _outside(nodes, trial):
        nodes |= _graph(trial.eval(), images)  # in training, a block may be dropped at random
        # A checkpointed first block is in the graph only if the images are.
        with suppress(RuntimeError):
            nodes |= _graph(trial.train(), images.clone().requires_grad_())
    if any(node.name() == "CheckpointFunctionBackward" for node in nodes):
        raise ConfigError(
            f"The model {type(module).__name__} uses torch.utils.checkpoint with use_reentrant="
            "True, so these would never train: "
            f"{', '.join(_outside(nodes, trial)[:8]) or 'the layers before it'}. {_CALL_DIRECTLY}"
        )
    return _outside(nodes, trial)


def _graph(module: nn.Module, images: Tensor) -> set[Node]:
    with torch.enable_grad():
        nodes, waiting = set(), [module(images.clone()).grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return nodes


def _outside(nodes: set[Node], module: nn.Module) -> list[str]:
    reached = {getattr(node, "variable", None) for node in nodes}
    named = module.named_parameters()
    return [name for name, each in named if each.requires_grad and each not in reached]
