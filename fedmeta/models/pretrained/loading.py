"""Building a pretrained network from its files, with transformers or timm. No code is fetched."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from fedmeta.core.errors import ConfigError, first_line
from fedmeta.models.pretrained.files import CONFIG, WEIGHTS, Files

# From timm's names of ResNet's tensors to transformers'. These count from 0.
_RESNET_NAMES = {
    r"^conv1": "embedder.embedder.convolution",
    r"^bn1": "embedder.embedder.normalization",
    **{rf"^layer{n + 1}": f"encoder.stages.{n}.layers" for n in range(4)},
    **{rf"conv{n + 1}": f"layer.{n}.convolution" for n in range(2)},
    **{rf"bn{n + 1}": f"layer.{n}.normalization" for n in range(2)},
    r"downsample\.0": "shortcut.convolution",
    r"downsample\.1": "shortcut.normalization",
}


class Encoder(nn.Module):
    """Takes images from 0 to 1 of any size, grey or in colour, and returns (count, features)."""

    mean: Tensor
    deviation: Tensor

    def __init__(
        self, network: nn.Module, size: int, mean: Sequence[float], deviation: Sequence[float]
    ) -> None:
        super().__init__()
        self.network, self.size = network, size
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("deviation", torch.tensor(deviation).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        if (side := images.shape[2]) != self.size:
            is_shrunk = bool(side > self.size)
            images = functional.interpolate(images, self.size, mode="bicubic", antialias=is_shrunk)
        answer = self.network((images - self.mean) / self.deviation)
        features: Tensor = answer if isinstance(answer, Tensor) else answer.pooler_output
        return features.flatten(1).float()


def dinov2(files: Files, size: int) -> nn.Module:
    from transformers import Dinov2Config, Dinov2Model
    from transformers.utils import logging

    logging.disable_progress_bar()
    config, tensors = Dinov2Config.from_dict(files.settings()), load_file(files.folder / WEIGHTS)
    if size % (patch := config.patch_size):
        raise ConfigError(f"model.size={size} must be a multiple of DINOv2's patch of {patch}.")
    # Given a folder, it would let the config name other weights than the pinned ones.
    network, found = Dinov2Model.from_pretrained(
        None, config=config, state_dict=tensors, output_loading_info=True, dtype=torch.float32
    )
    if unmatched := sorted({*found["missing_keys"], *found["unexpected_keys"]}):
        raise ValueError(f"its config and its weights disagree on {unmatched[0]}")
    # Otherwise every pass would resample the positions.
    tokens = torch.empty(1, 1 + (size // patch) ** 2, network.config.hidden_size)
    positions = network.embeddings.interpolate_pos_encoding(tokens, size, size)
    network.embeddings.position_embeddings = nn.Parameter(positions.detach())
    module: nn.Module = network
    return module


def resnet18(files: Files) -> nn.Module:
    """It takes timm's weights without timm, which needs a torchvision built for this PyTorch."""
    from transformers import ResNetConfig, ResNetModel

    network: nn.Module = ResNetModel(
        ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
    )
    tensors = {}
    for name, tensor in load_file(files.folder / WEIGHTS).items():
        for theirs, ours in _RESNET_NAMES.items():
            name = re.sub(theirs, ours, name)
        if not name.startswith("fc."):
            tensors[name] = tensor
    network.load_state_dict(tensors)
    return network


def timm_model(files: Files, size: int) -> nn.Module:
    try:
        import timm
    except RuntimeError as error:
        raise ConfigError(
            f"timm cannot be imported: {first_line(error)}. Install torch and torchvision "
            "together, from the same source."
        ) from error
    is_fixed = timm_settings(files).get("fixed_input_size")
    sized: dict[str, Any] = {"img_size": size} if is_fixed else {}
    network: nn.Module = timm.create_model(
        f"local-dir:{files.folder}", pretrained=True, num_classes=0, **sized
    )
    return network


def timm_settings(files: Files) -> dict[str, Any]:
    if not isinstance(settings := files.settings().get("pretrained_cfg"), dict):
        raise ConfigError(f"{files.folder / CONFIG} is not of a timm model.")
    return settings
