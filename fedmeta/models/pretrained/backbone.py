"""A frozen backbone, which every network of a process shares."""

import copy
import hashlib
from collections.abc import Mapping
from functools import lru_cache
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from xxhash import xxh3_128

from fedmeta.core.arrays import Floats, Indices
from fedmeta.models.pretrained.features import Features

Changes = Mapping[str, Tensor]  # what is added to some of the parameters, by their names

# Every pass has this many images, since a kernel's rounding may depend on their number.
_AT_ONCE_ON_CPU, _AT_ONCE_ON_GPU = 4, 64
_MOST_MODELS = 32  # whose features are held


class Backbone:
    """It is no `nn.Module`, so that it stays out of state dicts, messages and copies.

    Args:
        identity: All that determines its features, if they are to be cached on disk.
    """

    def __init__(self, encoder: nn.Module, identity: str | None) -> None:
        self.encoder, self._identity = encoder.eval().requires_grad_(False), identity

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def layers(self) -> dict[str, Tensor]:
        """Return the weights of its linear layers and convolutions, from first to last."""
        modules = self.encoder.named_modules()
        return {f"{n}.weight": e.weight for n, e in modules if isinstance(e, nn.Linear | nn.Conv2d)}

    def changed(self, changes: Changes, device: torch.device, is_rounded: bool) -> nn.Module:
        """Return a module with these changes, through which gradients reach them."""
        frozen = _placed(self, device, is_rounded)
        if not changes:
            return frozen
        exact = dict(_placed(self, device, False).named_parameters())
        tensors: dict[int, object] = {id(each): each for each in frozen.buffers()}
        for name, each in frozen.named_parameters():
            tensors[id(each)] = exact[name] + changes[name] if name in changes else each
        return copy.deepcopy(frozen, tensors)  # which takes those in the place of copies

    def embed(self, images: Tensor, changes: Changes) -> Tensor:
        """Return (count, features). Without a gradient, an image is embedded only once."""
        device = images.device
        is_rounded = torch.is_autocast_enabled(device.type)
        needs_gradient = any(each.requires_grad for each in (images, *changes.values()))
        is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
        if (needs_gradient and torch.is_grad_enabled()) or is_traced or not len(images):
            features: Tensor = self.changed(changes, device, is_rounded)(images)
            return features

        @torch.no_grad()
        def embed(places: Indices) -> Floats:
            module = self.changed(changes, device, is_rounded)
            size = _AT_ONCE_ON_CPU if device.type == "cpu" else _AT_ONCE_ON_GPU
            filled = np.pad(places, (0, -len(places) % size), "edge").reshape(-1, size)
            rows = torch.cat([module(images[each].contiguous()) for each in filled])
            found: Floats = rows[: len(places)].numpy(force=True)
            return found

        arithmetic = device.type, is_rounded, torch.get_num_threads(), tuple(images.shape[1:])
        known = _features(self, arithmetic, _digest(changes))
        stored = images.permute(0, 2, 3, 1).contiguous().numpy(force=True)
        return torch.from_numpy(known.of(stored, embed)).to(device)


@lru_cache(8)
def _placed(backbone: Backbone, device: torch.device, is_rounded: bool) -> nn.Module:
    """Autocast would round the frozen weights anew in every pass."""
    if device.type == "cpu" and not is_rounded:
        return backbone.encoder
    placed = copy.deepcopy(backbone.encoder).to(device)
    for weight in map(placed.get_parameter, backbone.layers() if is_rounded else ()):
        weight.data = weight.data.bfloat16()
    return placed


@lru_cache(_MOST_MODELS)
def _features(backbone: Backbone, arithmetic: object, changes: bytes | None) -> Features:
    """Only the unchanged backbone's are worth keeping for later runs."""
    if changes or not backbone._identity:
        return Features()
    return Features(
        hashlib.sha256(repr((backbone._identity, arithmetic)).encode()).hexdigest()[:24]
    )


def _digest(changes: Changes) -> bytes | None:
    if not any(each.any() for each in changes.values()):
        return None
    digest = xxh3_128()
    for each in changes.values():
        digest.update(each.float().contiguous().numpy(force=True).data)
    return digest.digest()
