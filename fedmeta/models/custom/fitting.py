"""Fitting a user's module to the images that it is given, and to one tensor of features."""

import copy
import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from fedmeta.core.errors import ConfigError, printable
from fedmeta.models.custom.subclassing import mix_into

# What libraries call an image's features among several outputs, the likeliest first.
_USUAL = (
    "image_embeds",
    "pooler_output",
    "x_norm_clstoken",
    "embedding",
    "embeddings",
    "features",
    "last_hidden_state",
    "logits",
)


class GreyAsColour(nn.Module):
    """Repeats a grey image's channel, for a module that was built for colour."""

    def forward(self, images: Tensor) -> Any:
        return super().forward(images.repeat(1, 3, 1, 1) if images.shape[1] == 1 else images)


def fitted(module: nn.Module, images: Tensor) -> nn.Module:
    """Change `module` in place, if it does not turn `images` into one tensor, and return it."""
    name, trial = type(module).__name__, copy.deepcopy(module).train()
    try:
        output = trial(images.clone())
    except Exception as error:
        is_grey = images.shape[1] == 1
        try:
            output = trial(images.repeat(1, 3, 1, 1) if is_grey else images[:, :1].clone())
        except Exception:
            raise error from None
        if not is_grey:
            raise ConfigError(
                f"The model {name} failed on colour images, and takes grey ones. Give its first "
                "layer 3 channels, or make the images grey, as data.channels=1 does."
            ) from error
        mix_into(module, GreyAsColour)
    if not _has_rows(output, len(images)):
        key = _key_of_features(output, len(images))
        if key is None:
            raise ConfigError(
                f"The model {name} must return one tensor, with a row for each image. For "
                f"{len(images)} images it returned {_described(output)}. Make its `forward` return "
                "the features alone, of shape (count, features)."
            )
        module.register_forward_hook(partial(_take, key))
    return module


def _key_of_features(output: Any, count: int) -> Any:
    keys = [key for key, part in _parts(output).items() if _has_rows(part, count)]
    return keys[0] if len(keys) == 1 else next((key for key in _USUAL if key in keys), None)


def _take(key: Any, module: nn.Module, inputs: Any, output: Any) -> Any:
    """Some models return their other outputs only in training."""
    return output if isinstance(output, Tensor) else _parts(output)[key]


def _has_rows(output: Any, count: int) -> bool:
    return isinstance(output, Tensor) and output.ndim > 1 and len(output) == count


def _parts(output: Any) -> Mapping[Any, Any]:
    if isinstance(output, Mapping):
        return output
    if isinstance(output, tuple | list):
        return dict(zip(getattr(output, "_fields", range(len(output))), output, strict=True))
    return vars(output) if dataclasses.is_dataclass(output) else {}


def _described(output: Any) -> str:
    if isinstance(output, Tensor):
        return f"a tensor of shape {tuple(output.shape)}"
    parts = ", ".join(f"{key!r}: {_described(part)}" for key, part in _parts(output).items())
    return f"a {type(output).__name__}" + (f" with {printable(parts)}" if parts else "")
