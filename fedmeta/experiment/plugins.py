"""The components of a run that a user's code supplies, and the model that its settings name."""

from dataclasses import dataclass, replace
from typing import Self

from fedmeta.config.schema import Config
from fedmeta.data.imageset import IMAGE_SIZE
from fedmeta.errors import ConfigError, FedmetaError
from fedmeta.learning.algorithms.base import ALGORITHMS
from fedmeta.learning.models.base import Model, create_model
from fedmeta.plugins import KINDS, Plugin
from fedmeta.progress import Progress


@dataclass(frozen=True)
class Plugins:
    """The user's code of each kind. It holds no built object, so it can be sent to a Ray worker."""

    data: Plugin | None = None
    model: Plugin | None = None
    algorithm: Plugin | None = None
    attack: Plugin | None = None
    defense: Plugin | None = None

    @classmethod
    def find(cls, config: Config, progress: Progress) -> tuple[Config, Self]:
        """Read the code that `config` names. Also return `config` with its paths and hashes."""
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


def model_of(config: Config, plugins: Plugins, classes: int = 0) -> Model:
    """Create the run's model. Under global labels its head has an output for each of `classes`."""
    data = config.data
    try:
        model = create_model(
            config.model.name,
            config.task.ways,
            plugins.model,
            image_size=data.image_size or IMAGE_SIZE,
            channels=data.channels or 1,
            classes=classes if ALGORITHMS[config.algorithm.name].global_labels else 0,
            drawings=data.drawings is not False,
        )
    except FedmetaError:
        raise
    except ValueError as error:
        raise ConfigError(f"{error}. Raise data.image_size.") from error
    assert model.parameters  # builds a user's model
    return model
