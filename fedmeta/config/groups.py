"""What Hydra makes of `conf/`, of a user's YAML, and of the options that are chosen."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from fedmeta.config.overrides import CONF, GROUP_KEYS, options_of, quoted, written_options
from fedmeta.config.schema import GROUPS
from fedmeta.config.user_files import Folder, UserFile, split_arguments
from fedmeta.core.errors import ConfigError
from fedmeta.core.files import Json
from fedmeta.core.plugins import CUSTOM, KINDS
from fedmeta.learning.algorithms.base import ALGORITHMS

_HYDRAS_OWN = ("hydra", "_dummy_empty_config_.yaml")  # in its store of configs
_PRIMARY = "_fedmeta"


@dataclass(frozen=True)
class Composition:
    """The presets and then the user's files, in the order in which they apply, and the options."""

    folder: Folder
    presets: list[str] | None  # None: the default one
    files: list[UserFile]
    choices: dict[str, str]

    @classmethod
    def of(cls, folder: Folder, typed: Mapping[str, str]) -> Self:
        typed, primary = dict(typed), UserFile.read(folder.primary) if folder.primary else []
        named = [name for file in primary for name in file.experiments]
        named = [typed.pop("experiment")] if "experiment" in typed else named
        presets, own = _experiments(folder, named, [])
        if own and (last := folder.option("experiment", named[-1])):
            next(f for f in own if f.path == last).body.setdefault("preset", last.stem)
        is_last = any(file.beats_experiment for file in primary)
        files = [*own, *primary] if is_last else [*primary, *own]

        choices = {g: file.choices[g] for file in primary for g in file.weak if g in file.choices}
        for file in files:
            weak = file.weak if file in primary else set()
            choices |= {group: name for group, name in file.choices.items() if group not in weak}
        choices |= typed
        # Hydra would apply a user's option before the preset, whose settings would then beat it.
        for group in [group for group in GROUP_KEYS if group in choices]:
            if path := folder.option(group, choices[group]):
                option, name = UserFile.read(path, group), choices.pop(group)
                choices |= {group: name} if name in options_of(group) else {}
                choices |= {
                    g: n
                    for f in option
                    for g, n in f.choices.items()
                    if g == group or g not in typed
                }
                for file in files:  # whose keys in that section are for this option too
                    if file.choices.get(group) == name:
                        del file.choices[group]
                files = [*files, *option] if group in typed else [*option, *files]
        for file in files:
            file.check_keys(choices)
        return cls(folder, presets if named else None, files, choices)

    def settings(self) -> Json:
        """Return the composed settings, with their interpolations unresolved."""
        composed: Any = OmegaConf.to_container(self.compose())
        for group in GROUP_KEYS[1:]:
            option, section = self.choices.get(group, ""), composed[group]
            if not isinstance(section, dict):
                raise ConfigError(f"{group} must be a section with keys, and not {section!r}.")
            if group in KINDS and "." in option:
                section["_target_"] = option
            elif option in options_of(group) and option != CUSTOM:
                section["name"] = option  # whatever an included file says
                section.pop("_target_", None)
            if section.get("_target_"):
                composed[group] = split_arguments(group, section)
        if kind := ALGORITHMS.get(composed["algorithm"].get("name")):
            composed["algorithm"].setdefault("adapter", kind.adapter)
        return dict(composed)

    def compose(self, hydras: Sequence[str] | None = None) -> DictConfig:
        """With `hydras`, which are overrides of Hydra's own settings, the result has those too."""
        overrides = [self._override(group, option) for group, option in self.choices.items()]
        presets = self.presets or []
        overrides += [self._override("experiment", each) for each in presets][:1]
        overrides += ["~experiment"] * (self.presets == [])
        folders = [self.folder.path, *(file.path.parent for file in self.files)]
        searched = [quoted(f"file://{each}") for each in dict.fromkeys(folders) if each]
        overrides.append(f"hydra.searchpath=[{','.join(searched)}]")
        with _our_store() as store, explained([file.path for file in self.files]):
            names = [f"_file{number}" for number in range(len(self.files))]
            for name, file in zip(names, self.files, strict=True):
                store.store(name, file.node(self.choices), package="_global_")
            more = [f"experiment/{each}" for each in presets[1:]]
            store.store(_PRIMARY, {"defaults": ["config", *more, *names, "_self_"]})
            with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
                return hydra.compose(_PRIMARY, [*overrides, *(hydras or [])], hydras is not None)

    def _override(self, group: str, option: str) -> str:
        if group in KINDS and "." in option:
            return f"{group}={CUSTOM}"
        if group in GROUP_KEYS and option not in options_of(group):
            known = ", ".join([*self.folder.options(group), *written_options(group)])
            raise ConfigError(f"{group}={option} is unknown. Choose from: {known}.")
        is_listed = any(isinstance(e, dict) and group in e for f in self.files for e in f.defaults)
        is_new = not (group in GROUP_KEYS or group.startswith("hydra/") or is_listed)
        return f"{'+' * is_new}{group}={quoted(option)}"


def _experiments(
    folder: Folder, names: Sequence[str], above: list[Path]
) -> tuple[list[str], list[UserFile]]:
    """Return the presets and the user's files that these experiments are made of."""
    presets, files = list[str](), list[UserFile]()
    for name in names:
        if (path := folder.option("experiment", name)) and path not in above:
            read = UserFile.read(path)
            bases = [each for file in read for each in file.experiments]
            more, earlier = _experiments(folder, bases, [*above, path])
            presets, files = [*presets, *more], [*files, *earlier, *read]
        else:  # ours, even if a user's file that builds on it has the same name
            presets.append(name)
    return list(dict.fromkeys(presets)), files


@contextmanager
def _our_store() -> Iterator[ConfigStore]:
    """Make each component an option of its group.

    The caller may be a Hydra application itself, so Hydra's global state is put back afterwards.
    """
    instance, store = GlobalHydra.instance(), ConfigStore.instance()
    theirs = instance.hydra, store.repo
    instance.hydra, store.repo = None, {k: v for k, v in store.repo.items() if k in _HYDRAS_OWN}
    try:
        for group, registry in GROUPS.items():
            for name in registry:
                store.store(name, {"name": name}, group)
        yield store
    finally:
        GlobalHydra.instance().hydra, store.repo = theirs


@contextmanager
def explained(files: Sequence[Path] = ()) -> Iterator[None]:
    """Turn Hydra's and OmegaConf's errors into one line, which names the user's `files`."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        cause = error.__cause__ if isinstance(error.__cause__, OmegaConfBaseException) else error
        key, lines = getattr(cause, "full_key", None), str(cause).splitlines() or [repr(cause)]
        reason = " ".join(lines) if isinstance(cause, YAMLError) else lines[0]
        for number, file in enumerate(files):
            reason = reason.replace(f"_file{number}", str(file))
        raise ConfigError(f"Bad value for {key}: {reason}." if key else reason) from error
