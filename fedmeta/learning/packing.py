"""A network that a user's code has changed, as one flat array that can be cached or sent."""

import json
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.numpy import load, save
from torch import Tensor

from fedmeta.core.arrays import Floats
from fedmeta.learning.network import Network, network_of, with_precision
from fedmeta.learning.precision import FLOAT32
from fedmeta.models.base import Model
from fedmeta.models.embeddings import state_of
from fedmeta.models.generator import seeded
from fedmeta.models.tensors import Tensors

_BLANK, _TRAINABLE = ".is_blank", ".trainable"  # no tensor's name starts with a dot
_ONLY_TENSORS = (
    "Only the values of its parameters and buffers are kept, so leave its layers as they are and "
    "remove any hooks, as torch.nn.utils.prune.remove does"
)


def packed(network: object, model: Model, sample: list[Tensor], device: str) -> NDArray[Any]:
    """Raises `TypeError` unless what `unpacked` restores treats the `sample` images alike."""
    if not isinstance(network, Network):
        raise TypeError(f"`prepare` must return a Network, not {type(network).__name__}")
    state = state_of(network.float())
    if broken := [name for name, each in state.items() if np.isnan(each).any()]:
        raise TypeError(f"`prepare` returned a network whose {broken[0]} is not a number (NaN)")
    trained = set(network.trainable())
    fitting = [each for each in (model, model.blank) if _fits(network, state, each)]
    if not fitting:
        raise TypeError(f"`prepare` returned a network with other layers. {_ONLY_TENSORS}")
    variant = max(fitting, key=lambda each: trained == set(each.shapes))
    names = np.frombuffer(json.dumps(sorted(trained)).encode(), np.uint8)
    content = save({**state, _BLANK: np.array(variant.is_blank), _TRAINABLE: names})
    array = np.frombuffer(content, np.uint8)

    images, restored = torch.cat(sample), restored_network(array, model, device)
    both = with_precision(network, FLOAT32), restored
    theirs, ours = (_features(each.to(device), images) for each in both)
    if theirs.shape != ours.shape or not (theirs - ours).norm() <= 1e-3 * theirs.norm():
        raise TypeError(f"`prepare` returned a network that cannot be stored. {_ONLY_TENSORS}")
    return array


def unpacked(array: NDArray[Any], model: Model) -> tuple[Model, Floats]:
    """Return the variant of `model` that a packed network is, and its weights."""
    return _variant(load(array.tobytes()), model)


def restored_network(array: NDArray[Any], model: Model, device: str) -> Network:
    """Return a packed network, with the same parameters frozen."""
    state = load(array.tobytes())
    trainable = json.loads(state[_TRAINABLE].tobytes())
    network = network_of(*_variant(state, model), device)
    for name, parameter in network.named_parameters():
        parameter.requires_grad_(name in trainable)
    return network


def _variant(state: dict[str, NDArray[Any]], model: Model) -> tuple[Model, Floats]:
    del state[_TRAINABLE]
    variant = model.blank if state.pop(_BLANK) else model
    if (outputs := len(state["head.bias"])) != variant.outputs:
        variant = replace(variant, classes=outputs)
    weights = variant.flatten({name: state.pop(name) for name in variant.shapes})
    return replace(variant, given=Tensors(state)), weights


def _fits(network: Network, state: Tensors, model: Model) -> bool:
    """A head may have any number of outputs, and there may be more buffers."""
    wanted = {name: each.shape for name, each in model.built_in.items()} | model.embedding_shapes
    head = getattr(network.head, "out_features", 0)
    wanted |= {"head.weight": (head, model.features), "head.bias": (head,)}
    found = {name: each.shape for name, each in state.items()}
    parameters = {name for name, _ in network.named_parameters()}
    return wanted.items() <= found.items() and parameters <= wanted.keys()


@torch.no_grad()
def _features(network: Network, images: Tensor) -> Tensor:
    with seeded(0):
        return torch.cat([network.eval().embed(images.clone()), network(images.clone())], dim=1)
