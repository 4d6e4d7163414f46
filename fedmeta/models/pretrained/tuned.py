"""What the federation adds to a backbone. Its parameters are offsets, which start at 0."""

import copy
import math

import torch
from torch import Tensor, nn

from fedmeta.models.pretrained.backbone import Backbone

# Offsets are scaled, so that the rates which suit a small network suit each kind of them.
_LORA_SCALE, _FULL_SCALE = 0.5, 0.005


class Head(nn.Module):
    """A linear map of the features, which starts as the identity."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.offset = nn.Parameter(torch.zeros(features, features))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.offset)

    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return features + features.to(self.offset.dtype) @ self.offset.T


class LowRank(nn.Module):
    """LoRA's change to a weight (Hu and others, 2021)."""

    def __init__(self, shape: torch.Size, rank: int) -> None:
        super().__init__()
        self.shape = shape
        self.up = nn.Parameter(torch.empty(shape[0], rank))
        self.down = nn.Parameter(torch.empty(rank, math.prod(shape[1:])))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.up)
        nn.init.normal_(self.down, std=self.down.shape[1] ** -0.5)

    def forward(self) -> Tensor:
        return (_LORA_SCALE * self.up @ self.down).view(self.shape)


class FullRank(nn.Module):
    """Any change to a parameter."""

    def __init__(self, shape: torch.Size) -> None:
        super().__init__()
        self.offset = nn.Parameter(torch.zeros(shape))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.offset)

    def forward(self) -> Tensor:
        return _FULL_SCALE * self.offset


class Tuned(nn.Module):
    """A backbone with changes to some of its parameters, and then a `Head`.

    The backbone is always in evaluation mode, so no image affects another's features.
    """

    def __init__(self, backbone: Backbone, features: int, changes: dict[str, nn.Module]) -> None:
        super().__init__()
        self.backbone, self.names = backbone, list(changes)
        self.changes, self.head = nn.ModuleList(changes.values()), Head(features)

    def forward(self, images: Tensor) -> Tensor:
        features: Tensor = self.head(self.backbone.embed(images.float(), self._changes()))
        return features

    @torch.no_grad()
    def standalone(self) -> nn.Sequential:
        """Return the changed backbone and the head as ordinary modules, which share nothing."""
        encoder = copy.deepcopy(self.backbone.encoder).to(self.head.offset.device)
        for name, change in self._changes().items():
            encoder.get_parameter(name).add_(change)
        return nn.Sequential(encoder, copy.deepcopy(self.head)).eval()

    def _changes(self) -> dict[str, Tensor]:
        with torch.autocast(self.head.offset.device.type, enabled=False):
            pairs = zip(self.names, self.changes, strict=True)
            return {name: change().float() for name, change in pairs}
