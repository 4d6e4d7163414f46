"""A user's own YAML: a primary config, an experiment, or another option for a group.

Hydra composes these files apart from fedmeta's presets, so that they always apply on top. Each
file goes into Hydra's store, with every way to choose an option spelt as `override`.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from itertools import product
from pathlib import Path
from typing import Any, Self

from omegaconf import DictConfig, OmegaConf

from fedmeta.config.groups import ROOT, composed, explained
from fedmeta.config.overrides import (
    CONFIG_DIR,
    CONFIG_NAME,
    GROUP_KEYS,
    SETTINGS,
    TEXTS,
    key_of,
    options_of,
    quoted,
    timm_variant,
    unknown_setting,
    written_options,
)
from fedmeta.config.schema import GROUPS, Config
from fedmeta.config.yaml_files import read_yaml
from fedmeta.core.errors import ConfigError
from fedmeta.core.files import Json, user_path
from fedmeta.core.plugins import CUSTOM, KINDS
from fedmeta.core.settings import flatten, specs_of

_YAML = (".yaml", ".yml")
_DEFAULT_PRESET = "quickstart"
_HYDRAS_FOLDERS = ("hydra.run.dir", "hydra.sweep.dir")
_SELF, _EXPERIMENT, _SECTIONS = "_self_", "experiment", GROUP_KEYS[1:]


@dataclass(frozen=True)
class Folder:
    """What `--config-dir` and `--config-name` say."""

    path: Path | None = None
    primary: Path | None = None

    @classmethod
    def named_by(cls, arguments: Sequence[str]) -> Self:
        given = {key_of(each): each.partition("=")[2] for each in arguments}
        folder, name = given.get(CONFIG_DIR), given.get(CONFIG_NAME)
        if folder is None and name is None:
            return cls()
        if not (path := user_path(folder or ".").absolute()).is_dir():
            raise ConfigError(f"{CONFIG_DIR} must name a folder, and {path} is none.")
        primary = _yaml(path / (name or "config"))
        return cls(path, primary if name or primary.exists() else None)

    def option(self, group: str, choice: str) -> Path | None:
        """Return the user's file that a choice names. None: it names a built-in option or code."""
        if group == _EXPERIMENT and is_yaml(choice):
            return user_path(choice).absolute()
        files = (self.path / group).glob("*") if self.path else []
        own = {each.stem: each for each in sorted(files) if is_yaml(each.name)}
        is_open = (group in KINDS and "." in choice) or timm_variant(group, choice)
        if choice in (*own, *options_of(group)) or is_open:
            return own.get(choice)
        known = ", ".join([*own, *written_options(group)])
        raise ConfigError(f"{group}={choice} is unknown. Choose from: {known}.")


def is_yaml(name: str) -> bool:
    return name.lower().endswith(_YAML)


def _yaml(named: Path) -> Path:
    suffixes = [""] if is_yaml(named.name) else [*_YAML, *map(str.upper, _YAML)]
    files = [Path(f"{named}{suffix}") for suffix in suffixes]
    return next((each for each in files if each.exists()), files[0])


@dataclass
class _File:
    path: Path
    body: Json
    defaults: list[Any] = field(default_factory=list)
    choices: dict[str, str] = field(default_factory=dict)  # the options that it overrides


class UserConfig:
    """A user's files, if there are any, under the options that the command line has `typed`."""

    def __init__(self, folder: Folder, typed: Mapping[str, str]) -> None:
        self.presets: list[str] = []  # that the files build on
        self._folder, self._typed = folder, dict(typed)
        self._files: dict[str, _File] = {}  # by their names in Hydra's store
        self._options = {f"{g}/{e}": {g: {"name": e}} for g in _SECTIONS for e in options_of(g)}
        self._default_options: dict[str, str | None] = dict.fromkeys(_SECTIONS)
        self._experiments: list[str] = []  # that the primary config names
        self._primary_is_last = False
        primary = [self._add_file(folder.primary, "")] if folder.primary else []
        named = [self._typed.pop(_EXPERIMENT)] if _EXPERIMENT in typed else self._experiments
        experiments = self._add_experiments(named or [_DEFAULT_PRESET])
        if experiments and (last := folder.option(_EXPERIMENT, named[-1])):
            self._files[experiments[-1].lstrip("/")].body.setdefault("preset", last.stem)
        self._order = experiments + primary if self._primary_is_last else primary + experiments

    def compose(self, hydras: Sequence[str] = ()) -> DictConfig:
        """Compose the files and Hydra's own section, with `hydras` as overrides of that."""
        chosen = {g: self._add_option(g, e) for g, e in self._typed.items() if g in _SECTIONS}
        overrides = [f"{group}={name}" for group, name in chosen.items()]
        listed = {_choice_in(e, "")[0] for file in self._files.values() for e in file.defaults}
        for group in (group for group in self._typed if group not in chosen):
            overrides.append(
                f"{'' if group in listed else '+'}{group}={quoted(self._typed[group])}"
            )
        folders = [self._folder.path, *(file.path.parent for file in self._files.values())]
        searched = [quoted(f"file://{each}") for each in dict.fromkeys(folders) if each]
        overrides.append(f"hydra.searchpath=[{','.join(searched)}]")
        # An option that a file chooses applies before the files, and a typed one after them.
        before = [{g: name} for g, name in self._default_options.items() if g not in chosen]
        root = {"defaults": [*before, *self._order, *({group: None} for group in chosen), _SELF]}
        files = {name: {"defaults": e.defaults, **e.body} for name, e in self._files.items()}
        with explained({name: file.path for name, file in self._files.items()}):
            return composed({**self._options, **files, ROOT: root}, [*overrides, *hydras])

    def settings(self) -> Json:
        """Return what the files and the typed options set, not yet interpolated."""
        settings: Any
        if self._folder.path or self._files:
            tree = self.compose()
            if self._drop_keys_of_overridden_choices(tree.hydra.runtime.choices):
                tree = self.compose()
            settings = OmegaConf.to_container(tree, enum_to_str=True)
            settings["hydra"] = {"mode": settings["hydra"]["mode"]}
        else:  # which spares most commands a composition
            for group, option in self._typed.items():
                self._add_option(group, option)
            settings = {group: {"name": option} for group, option in self._typed.items()}
        for kind in KINDS:
            option = _option_in(settings.get(kind))
            if variant := timm_variant(kind, option):
                settings[kind] |= {"name": option.partition(":")[0], "variant": variant}
            elif "." in option:
                settings[kind] = _with_arguments(kind, settings[kind]) | {"_target_": option}
        for key, value in flatten(settings).items():
            if fault := _fault(key, value, settings):
                paths = (file.path for file in self._files.values() if key in flatten(file.body))
                raise ConfigError(f"{next(paths, self._folder.path)} {fault}")
        return dict(settings)

    def _add_file(self, path: Path, group: str, above: Sequence[Path] = (), name: str = "") -> str:
        """Store an option of `group`, or else a primary config. The files `above` include it."""
        entries, body = read_yaml(path, "" if group == _EXPERIMENT else group)
        if key := next((key for key in _HYDRAS_FOLDERS if key in flatten(body)), None):
            raise ConfigError(f"{key} has no effect. A run's or a sweep's folder is set by out.")
        name = name or f"_file{len(self._files)}_"
        file = self._files[name] = _File(path, body)
        experiments = self._take_defaults(file, entries, group, [*above, path])
        if named := _option_in(body.pop(_EXPERIMENT, None)):
            experiments = [named]
            self._primary_is_last |= not group
        if group:
            file.defaults[:0] = self._add_experiments(experiments, [*above, path])
        else:
            self._experiments += experiments
        # Left in the body, a name would beat the option that a later file or the command chooses.
        for key in _SECTIONS:
            if option := _option_in(body.get(key)):
                file.choices[key] = option
                body[key] = {k: v for k, v in body[key].items() if k not in ("name", "_target_")}
        if group in file.choices:  # here it says what this option builds on
            body.setdefault(group, {})["name"] = file.choices.pop(group)
        file.defaults += [
            {f"override /{g}": self._add_option(g, e)} for g, e in file.choices.items()
        ]
        return f"/{name}"

    def _take_defaults(
        self, file: _File, entries: list[Any], group: str, above: Sequence[Path]
    ) -> list[str]:
        """Sort a defaults list into the file's choices and the rest. Return its experiments."""
        experiments = []
        for entry in entries if _SELF in entries else [*entries, _SELF]:
            key, option, overrides = _choice_in(entry, group)
            beside = _yaml(file.path.parent / str(entry).lstrip("/"))
            if beside.parent == file.path.parent and beside.exists() and beside not in above:
                file.defaults.append(self._add_file(beside, group, above))
            elif key == _EXPERIMENT:
                experiments += [option] if option else []
                self._primary_is_last |= not group and _SELF not in file.defaults
            elif key in _SECTIONS and not (group or overrides):
                self._default_options[key] = self._add_option(key, option) if option else None
            elif option and (key in _SECTIONS or key.startswith("hydra/")):
                file.choices[key] = option
            else:
                file.defaults.append(entry)
        return experiments

    def _add_experiments(self, names: Sequence[str], above: Sequence[Path] = ()) -> list[str]:
        stored = []
        for name in names:
            if (path := self._folder.option(_EXPERIMENT, name)) and path not in above:
                stored.append(self._add_file(path, _EXPERIMENT, above))
            elif name not in self.presets:  # even if a file that builds on it has the same name
                self.presets.append(name)
        return stored

    def _add_option(self, group: str, option: str) -> str:
        """Return an option's name in the store. As it is written, it could be any path."""
        if group not in _SECTIONS:
            return option
        stored = f"_{os.fsencode(option).hex()}_"
        if not (path := self._folder.option(group, option)):
            self._options[f"{group}/{stored}"] = {group: {"name": option}}
        elif (name := f"{group}/{stored}") not in self._files:
            self._add_file(path, group, name=name)
            if option in options_of(group):  # it amends the built-in option of that name
                self._files[name].body.setdefault(group, {}).setdefault("name", option)
        return stored

    def _drop_keys_of_overridden_choices(self, final: Mapping[str, str]) -> bool:
        """A file's arguments and adapter are for the option that it chooses, and for no other."""
        is_changed = False
        for file, kind in product(self._files.values(), KINDS):
            option, section = file.choices.get(kind), file.body.get(kind)
            if option and section and final[kind] != self._add_option(kind, option):
                if option not in options_of(kind):
                    section = _with_arguments(kind, section)
                kept = section.keys() - {"name", "args", "adapter"}
                file.body[kind], is_changed = {key: section[key] for key in kept}, True
        return is_changed


def _choice_in(entry: Any, group: str) -> tuple[str, str | None, bool]:
    """Return the group and the option of an entry of `defaults`, and whether it overrides."""
    if isinstance(entry, dict) and len(entry) == 1:
        ((written, option),) = entry.items()
        words = str(written).split()
        if isinstance(option, str | None):
            return key_of(words[-1].lstrip("/")), option, "override" in words
    elif isinstance(entry, str):
        name = entry.lstrip("/").removeprefix("experiment/").removesuffix(".yaml")
        if name == "config":
            return _EXPERIMENT, None, True
        if group and name in options_of(group):
            return group, name, True
        if name in options_of(_EXPERIMENT) or "experiment/" in entry:
            return _EXPERIMENT, name, True
    return "", None, True


def _option_in(section: object) -> str:
    if not isinstance(section, dict):
        return ""
    return str(section.get("_target_") or section.get("name") or "")


def _with_arguments(kind: str, section: Json) -> Json:
    """Move the keys that are none of ours into `args`, since Hydra's users write them so."""
    known = {each.name for each in fields(getattr(Config(), kind))}
    theirs = {key: value for key, value in section.items() if key not in known}
    ours = {key: value for key, value in section.items() if key in known}
    return ours | {"name": CUSTOM, "args": (section.get("args") or {}) | theirs}


def _fault(key: str, value: Any, settings: Json) -> str | None:
    """Return what is wrong with a file that sets `key`, as the rest of a sentence."""
    kind, _, name = key.partition(".")
    if key not in SETTINGS:
        is_free = key in ("preset", "hydra.mode") or "args." in key or "sha256" in key
        is_free = is_free or key.startswith(("defense.traits.", "eval.controls."))
        return (
            None
            if is_free or (kind in _SECTIONS and name == "name")
            else f"has the unknown {unknown_setting(key)}"
        )
    values = value if isinstance(value, list) else [value]
    if key in TEXTS and any(isinstance(each, int | float) for each in values):
        return (
            f"has a file in which {key} is a name, and YAML reads it as {value}. Put it in quotes."
        )
    if kind in KINDS and settings[kind].get("_target_") and value != SETTINGS[key][0]:
        options: Mapping[str, type] = GROUPS[kind]
        readers = {option for option, each in options.items() if name in specs_of(each)}
        if readers and CUSTOM not in readers:
            return (
                f"sets {key}, which only fedmeta's own options read. For an argument of your code, "
                f"put it under {kind}.args."
            )
    return None
