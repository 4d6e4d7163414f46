"""Models that start from a pretrained backbone. Only what the federation adds is sent or stored."""

import json
from abc import abstractmethod
from dataclasses import dataclass, field, replace
from functools import lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

from fedmeta.core.errors import ConfigError, first_line, machine_fault
from fedmeta.core.extras import require
from fedmeta.core.lazy import nn, torch
from fedmeta.core.settings import positive, setting
from fedmeta.models.module import ModuleModel
from fedmeta.models.pretrained.files import Files, downloaded, located

if TYPE_CHECKING:
    from fedmeta.models.pretrained.backbone import Backbone

HEAD, LORA, ALL = "head", "lora", "all"


class Inputs(NamedTuple):
    """What a backbone was trained on. The defaults are ImageNet's."""

    size: int = 224
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    deviation: tuple[float, ...] = (0.229, 0.224, 0.225)


@dataclass(frozen=True, kw_only=True)
class BackboneModel(ModuleModel):
    library: ClassVar[str] = "transformers"
    extra: ClassVar[str] = "backbones"

    train: str = setting(HEAD, "What is federated, on a backbone.", choices=(HEAD, LORA, ALL))
    size: int | None = setting(None, "The side of a backbone's input. Default: its own.", (8, 518))
    rank: int = setting(8, "LoRA's rank.", (1, 256))
    depth: float = setting(0.17, "The share of the layers, the last, that get LoRA.", positive(1))
    backbone_sha256: str | None = setting(None, "Pins the weights.", pattern="[0-9a-f]{64}")
    # Only the user chooses these. They change no result.
    folder: str | None = field(default=None, repr=False)
    stores_features: bool = field(default=False, repr=False)

    @abstractmethod
    def published(self) -> Path:
        """Return the folder of its publisher's files."""

    @abstractmethod
    def network(self, files: Files, size: int) -> "nn.Module":
        """Load the pretrained network, without its classifier."""

    def inputs(self, files: Files) -> Inputs:
        return Inputs()

    def files(self) -> Files:
        require(self.library, self.extra, f"model={self.name}")
        return located(self.folder, self.backbone_sha256, self.published)

    def settled(self) -> Self:
        files = self.files()
        return replace(
            self, size=self.size or self.inputs(files).size, backbone_sha256=files.sha256
        )

    @property
    def is_pretrained(self) -> bool:
        return True

    def build(self) -> "nn.Module":
        from fedmeta.models.pretrained.tuned import FullRank, LowRank, Tuned

        backbone, features = _loaded(self._backbone_alone())
        changes: dict[str, nn.Module] = {}
        if self.train == LORA:
            layers = list(backbone.layers().items())
            last = layers[-max(round(self.depth * len(layers)), 1) :]
            changes = {name: LowRank(weight.shape, self.rank) for name, weight in last}
        elif self.train == ALL:
            changes = {n: FullRank(each.shape) for n, each in backbone.encoder.named_parameters()}
        return Tuned(backbone, features, changes)

    def _backbone_alone(self) -> Self:
        """Return the model with defaults for all that the frozen backbone does not depend on."""
        kept = {"size", "backbone_sha256", "folder", "stores_features", "variant"}
        return type(self)(2, **{name: each for name, each in vars(self).items() if name in kept})


@dataclass(frozen=True, kw_only=True)
class Dinov2Small(BackboneModel):
    name = "dinov2_small"
    about = "starts from DINOv2-small (Oquab and others, 2023), and embeds by its class token"

    def published(self) -> Path:
        return downloaded("facebook/dinov2-small", may_fetch=True)

    def network(self, files: Files, size: int) -> "nn.Module":
        from fedmeta.models.pretrained.loading import dinov2

        return dinov2(files, size)


@dataclass(frozen=True, kw_only=True)
class ResNet18(BackboneModel):
    name = "resnet18"
    about = "starts from a ResNet-18 that was trained on ImageNet (Wightman and others, 2021)"

    def published(self) -> Path:
        return downloaded("timm/resnet18.a1_in1k", may_fetch=True)

    def network(self, files: Files, size: int) -> "nn.Module":
        from fedmeta.models.pretrained.loading import resnet18

        return resnet18(files)


@dataclass(frozen=True, kw_only=True)
class Timm(BackboneModel):
    name = library = extra = "timm"
    about = "starts from any of timm's pretrained models, written as `timm:NAME`"

    variant: str | None = setting(None, "The NAME of `timm:NAME`.", pattern=r"\w[\w.-]{0,95}")

    def published(self) -> Path:
        """Some are huge, so one that a checkpoint or a server names is not fetched unasked."""
        if not self.variant:
            raise ConfigError("Name one of timm's models, as in model=timm:resnet50.a1_in1k.")
        return downloaded(f"timm/{self.variant}", may_fetch=not self.backbone_sha256)

    def inputs(self, files: Files) -> Inputs:
        from fedmeta.models.pretrained.loading import timm_settings

        given, usual = timm_settings(files), Inputs()
        size = given.get("input_size", [usual.size])[-1]
        return Inputs(size, given.get("mean", usual.mean), given.get("std", usual.deviation))

    def network(self, files: Files, size: int) -> "nn.Module":
        from fedmeta.models.pretrained.loading import timm_model

        return timm_model(files, size)


@lru_cache(2)
def _loaded(model: BackboneModel) -> tuple["Backbone", int]:
    """Return the backbone, and its number of features. It leaves PyTorch's generator as it was."""
    from fedmeta.models.generator import seeded
    from fedmeta.models.pretrained.backbone import Backbone
    from fedmeta.models.pretrained.loading import Encoder

    files = model.files()
    inputs = model.inputs(files)
    size = model.size or inputs.size
    try:
        with seeded(0), torch.no_grad():
            encoder = Encoder(model.network(files, size), size, inputs.mean, inputs.deviation)
            features = encoder.eval()(torch.zeros(1, 3, size, size)).shape[1]
    except Exception as error:  # the libraries raise any class for a folder of another model
        if isinstance(error, ConfigError) or machine_fault(error):
            raise
        raise ConfigError(
            f"Cannot use {files.folder} as model={model.name} at model.size={size}: "
            f"{first_line(error)}."
        ) from error
    libraries = [version(name) for name in ("fedmeta", "torch", model.library)]
    identity = json.dumps([model.name, files.sha256, files.settings(), size, libraries])
    return Backbone(encoder, identity if model.stores_features else None), features
