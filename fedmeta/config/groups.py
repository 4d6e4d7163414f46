"""Calling Hydra: on the presets in `conf/`, and on other configs that are put into its store."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import cast

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from fedmeta.config.overrides import CONF
from fedmeta.config.schema import GROUPS
from fedmeta.core.errors import ConfigError
from fedmeta.core.files import Json

ROOT = "_fedmeta"  # the primary config of every composition
_HYDRAS_OWN = ("hydra", "_dummy_empty_config_.yaml")  # in its store of configs


@lru_cache(maxsize=256)
def preset_settings(presets: tuple[str, ...], options: tuple[tuple[str, str], ...]) -> Json:
    """Compose the presets in their order, with an option for some of the groups."""
    configs: dict[str, Json] = {
        f"{group}/{name}": {group: {"name": name}}
        for group, registry in GROUPS.items()
        for name in registry
    }
    configs[ROOT] = {"defaults": ["config"]}
    overrides = [f"{group}={option}" for group, option in options]
    with explained():
        tree = composed(configs, [f"experiment=[{','.join(presets)}]", *overrides], CONF)
    return cast(Json, OmegaConf.to_container(tree))


def composed(
    configs: Mapping[str, Json], overrides: Sequence[str], folder: Path | None = None
) -> DictConfig:
    """Compose `configs[ROOT]`. Without a `folder` of files, the result has Hydra's own settings.

    The caller may be a Hydra application itself, so Hydra's global state is put back afterwards.
    """
    instance, store = GlobalHydra.instance(), ConfigStore.instance()
    theirs = instance.hydra, store.repo
    instance.hydra, store.repo = None, {k: v for k, v in store.repo.items() if k in _HYDRAS_OWN}
    try:
        for path, config in configs.items():
            group, _, name = path.rpartition("/")
            store.store(name, config, group or None, package="_global_")
        if folder:
            hydra.initialize_config_dir(str(folder), version_base="1.3")
        else:
            hydra.initialize(None, "fedmeta", version_base="1.3")
        return hydra.compose(ROOT, list(overrides), return_hydra_config=not folder)
    finally:
        GlobalHydra.instance().hydra, store.repo = theirs


@contextmanager
def explained(files: Mapping[str, Path] | None = None) -> Iterator[None]:
    """Turn Hydra's and OmegaConf's errors into one line, with the path of each stored file."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        cause = error.__cause__ if isinstance(error.__cause__, OmegaConfBaseException) else error
        key, lines = getattr(cause, "full_key", None), str(cause).splitlines() or [repr(cause)]
        reason = " ".join(lines) if isinstance(cause, YAMLError) else lines[0]
        for name, path in (files or {}).items():
            reason = reason.replace(name, str(path))
        raise ConfigError(f"Bad value for {key}: {reason}." if key else reason) from error
