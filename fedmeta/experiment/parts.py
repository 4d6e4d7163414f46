"""The parts of a run that a user's own code may supply, and the model that its settings name."""

from dataclasses import dataclass, replace
from typing import Self

from fedmeta.attacks.base import Attack
from fedmeta.config.plugin import KINDS
from fedmeta.config.schema import Config
from fedmeta.data.imageset import IMAGE_SIZE
from fedmeta.errors import ConfigError, FedmetaError
from fedmeta.learning.catalogue import create_model
from fedmeta.learning.models.base import Model
from fedmeta.learning.trainers import create_trainer
from fedmeta.plugins import Plugin
from fedmeta.progress import Progress


@dataclass(frozen=True)
class OwnParts:
    """Code, and never the objects that it builds, so that this can be sent to a Ray worker."""

    data: Plugin | None = None
    model: Plugin | None = None
    algorithm: Plugin | None = None
    attack: Plugin | None = None
    defense: Plugin | None = None

    @classmethod
    def find(cls, config: Config, progress: Progress) -> tuple[Config, Self]:
        """Also return `config` with each part's place and hash settled."""
        found = {kind: Plugin.find(kind, getattr(config, kind)) for kind in KINDS}
        for kind, plugin in found.items():
            if not plugin:
                continue
            settings = getattr(config, kind)
            if settings.sha256 not in (None, plugin.sha256):
                progress.warn(
                    f"{plugin.target} has changed since this run began, so its results may differ "
                    "from an unbroken run's."
                )
                config = replace(config, cache=False)  # no one version's code gives these weights
            config = replace(config, **{kind: plugin.settle(settings)})
        return config, cls(**found)

    def try_out(self, config: Config) -> None:
        """Build what only clients will build, so that a mistake shows before any training."""
        if self.algorithm:
            create_trainer(config.algorithm, self.algorithm)
        if self.attack:
            self.attack.build(Attack)


def model_of(config: Config, own: OwnParts, classes: int = 0) -> Model:
    """`classes` is the federation's count, which only supervised training has a head for."""
    data = config.data
    try:
        model = create_model(
            config.model.name,
            config.task.ways,
            own.model,
            image_size=data.image_size or IMAGE_SIZE,
            channels=data.channels or 1,
            classes=classes if config.algorithm.name == "supervised" else 0,
            drawings=data.drawings is not False,
        )
    except FedmetaError:
        raise
    except ValueError as error:
        raise ConfigError(f"{error}. Raise data.image_size.") from error
    assert model.parameters  # builds a user's model
    return model
