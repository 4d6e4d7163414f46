"""A model as a PyTorch module, which is how users' code meets it."""

import copy
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedmeta.core.arrays import Floats
from fedmeta.learning.precision import FLOAT32
from fedmeta.models.base import Model
from fedmeta.models.conv4 import BLOCKS, FILTERS, NORM_EPSILON, Conv4
from fedmeta.models.layout import Anatomy, anatomy, in_channels_last
from fedmeta.models.module import ModuleModel
from fedmeta.models.norms import SupportNorm2d, normalised_by


class Network(nn.Module):
    """An embedding and a linear head.

    Images are floats from 0 to 1, of shape (count, channels, size, size). The engines' layout,
    (count, row, column) and then any colours, is taken too.
    """

    _precision = FLOAT32
    _anatomy: Anatomy | None = None  # with which the embedding is known to take channels-last
    _is_contiguous = False  # whether it is known not to

    def __init__(self, embedding: nn.Module, head: nn.Linear) -> None:
        super().__init__()
        self.embedding, self.head = embedding, head

    def embed(self, images: Tensor, support: Tensor | None = None) -> Tensor:
        """Return (count, features).

        Batch normalisation that is not frozen uses the statistics of `images`, or if they are
        given those of the `support` images. Then no image affects another's features.
        """
        lent = support is not None and normalised_by(self.embedding, self._arranged(support))
        is_fast = self._anatomy is not None and self._anatomy == anatomy(self.embedding)
        with rounded(self._precision, images), lent or nullcontext():
            given = self._arranged(images)
            maps = in_channels_last(self.embedding, given) if is_fast else self.embedding(given)
        features = torch.flatten(maps, 1).contiguous()
        return features if self._precision == FLOAT32 else features.float()

    def _arranged(self, images: Tensor) -> Tensor:
        arranged = channels_first(images) if images.ndim in (3, 4) else images
        if arranged.ndim != 4 or arranged.shape[1] > arranged.shape[2]:
            raise TypeError(
                "a Network takes images of shape (count, channels, size, size), and was given "
                f"{tuple(images.shape)}"
            )
        return arranged.contiguous() if self._is_contiguous else arranged

    def forward(self, images: Tensor) -> Tensor:
        """Return the head's logits, of shape (count, ways)."""
        logits: Tensor = self.head(self.embed(images))
        return logits

    def trainable(self) -> dict[str, Tensor]:
        """Return the parameters that the federation trains, by name."""
        return {name: each for name, each in self.named_parameters() if each.requires_grad}


class Conv4Module(Network):
    """Conv4 as a PyTorch module. A checkpoint's tensors are its state dict."""

    def __init__(self, model: Conv4) -> None:
        blocks = (_block(FILTERS if i else model.channels, model.pooled) for i in range(BLOCKS))
        super().__init__(nn.Sequential(*blocks), nn.Linear(model.features, model.outputs))


def _block(channels: int, pooled: bool) -> nn.Sequential:
    return nn.Sequential(
        OrderedDict(
            conv=nn.Conv2d(channels, FILTERS, 3, stride=1 if pooled else 2, padding=1, bias=False),
            norm=SupportNorm2d(FILTERS, eps=NORM_EPSILON, track_running_stats=False),
            relu=nn.ReLU(),
            pool=nn.MaxPool2d(2) if pooled else nn.Identity(),
        )
    )


def rounded(precision: str, images: Tensor) -> AbstractContextManager[object]:
    """Return the context in which a pass over `images` has this precision."""
    if precision == FLOAT32:
        return nullcontext()
    return torch.autocast(images.device.type, torch.bfloat16)


def with_precision(network: Network, precision: str) -> Network:
    network._precision = precision
    return network


def sped_up(network: Network, model: Model, precision: str) -> Network:
    """Give `network` the precision, and channels-last for as long as its layers stay the same."""
    takes_it = not isinstance(model, ModuleModel) or model.template.takes_channels_last
    network._anatomy = anatomy(network.embedding) if takes_it else None
    network._is_contiguous = not takes_it
    return with_precision(network, precision)


def channels_first(images: Tensor) -> Tensor:
    """No image is as narrow as it has channels, so the shape tells the layout."""
    if images.ndim == 3:
        return images[:, None]
    return images.permute(0, 3, 1, 2) if images.shape[3] < images.shape[1] else images


def as_tensor(images: Floats, device: str = "cpu") -> Tensor:
    """Return a copy of stored images as (count, channels, size, size)."""
    return channels_first(torch.tensor(images, device=device)).contiguous()


def as_array(images: Tensor) -> Floats:
    """Invert `as_tensor`."""
    return images.float().permute(0, 2, 3, 1).squeeze(3).contiguous().numpy(force=True)


def network_of(model: Model, weights: Floats, device: str = "cpu") -> Network:
    """Return a new module in training mode, with a copy of `weights`."""
    with torch.device("meta"):  # skips the default initialisation and its global generator
        head = nn.Linear(model.features, model.outputs)
        ours = Conv4Module(model) if isinstance(model, Conv4) else None
    tensors = {
        name: torch.from_numpy(view.copy(order="C")).to(device)
        for name, view in model.tensors(weights).items()
    }
    if ours is not None:
        network: Network = ours
        network.load_state_dict(tensors, assign=True)
    else:
        assert isinstance(model, ModuleModel)
        embedding = copy.deepcopy(model.template.module).to(device)
        network = Network(embedding, head.to_empty(device=device))
        network.load_state_dict(tensors, strict=False)
    set_tensors(network, model.own_constants, device)
    return network


def weights_of(model: Model, network: Network) -> Floats:
    """Invert `network_of`."""
    return model.flatten({n: network.get_parameter(n).numpy(force=True) for n in model.shapes})


@torch.no_grad()
def set_tensors(module: nn.Module, arrays: Mapping[str, NDArray[Any]], device: str) -> None:
    """Copy arrays into the parameters and buffers of their names. Any other becomes a buffer."""
    for name, array in arrays.items():
        path, _, last = name.rpartition(".")
        owner, tensor = module.get_submodule(path), torch.from_numpy(np.array(array))
        if isinstance(present := getattr(owner, last, None), Tensor):
            present.copy_(tensor)
        else:
            owner.register_buffer(last, tensor.to(device))
